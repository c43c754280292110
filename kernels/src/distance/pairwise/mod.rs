//! The distances from each query to every row of a base, a batch of queries at a time.

mod cpu;
mod gpu;

use std::time::Duration;

use rayon::prelude::*;

use super::Metric;
use crate::device::Job;
use crate::vectors::{Element, Values, Vectors};
use crate::{Error, Result};

/// Vectors of one element type that can be read in any order, wherever they lie.
pub trait Rows: Send + Sync {
    fn count(&self) -> usize;
    fn row(&self, index: usize) -> Values<'_>;
}

impl Rows for Vectors<'_> {
    fn count(&self) -> usize {
        self.len()
    }

    fn row(&self, index: usize) -> Values<'_> {
        Vectors::row(self, index)
    }
}

/// A base, and whatever of it is kept on the GPU between batches.
pub struct Pairwise<B> {
    metric: Metric,
    base: B,
    valid: Vec<bool>,
    dim: Option<usize>,
    resident: Option<gpu::Resident>,
}

/// The distances of a batch of queries.
pub struct Distances {
    /// A row for each query, with a cell for each base row. Each is within 1e-4 of the distance,
    /// or under `dot` within 1e-6 of the product of the lengths. Those of invalid vectors mean nothing.
    pub cells: Vec<f32>,
    /// Which queries are valid.
    pub valid: Vec<bool>,
}

impl<B: Rows> Pairwise<B> {
    /// Checks the base, whose valid rows must have one length.
    pub fn new(metric: Metric, base: B) -> Result<Self> {
        if base.count() > i32::MAX as usize {
            let (rows, most) = (base.count(), i32::MAX);
            return Err(Error::Invalid(format!(
                "the base has {rows} rows, but a matrix has columns for at most {most}"
            )));
        }
        let (metric, mut dim) = (metric.simplest(), None);
        let valid = validate(metric, &base, &mut dim)?;
        Ok(Self {
            metric,
            base,
            valid,
            dim,
            resident: None,
        })
    }

    /// Which base rows are valid.
    pub fn valid(&self) -> &[bool] {
        &self.valid
    }

    pub fn distances(&mut self, job: &Job, queries: Vectors<'_>) -> Result<Distances> {
        let valid = validate(self.metric, &queries, &mut self.dim)?;
        // One thread would take longer to clear a large matrix than the GPU takes to fill it.
        let zeros = rayon::iter::repeat_n(0.0, valid.len() * self.valid.len());
        let mut cells: Vec<f32> = zeros.with_min_len(1 << 18).collect();
        if let (Some(queries), Some(base)) = (
            Valid::new(&queries, &valid),
            Valid::new(&self.base, &self.valid),
        ) {
            let matrix = Matrix {
                metric: self.metric,
                queries,
                base,
            };
            if let Some(stream) = job.place(matrix.saving(self.resident.is_some()))? {
                match gpu::fill(&stream, matrix, &mut self.resident, &mut cells) {
                    Ok(()) => return Ok(Distances { cells, valid }),
                    Err(error) => job.fall_back(error)?,
                }
            }
            cpu::fill(job, matrix, &mut cells)?;
        }
        Ok(Distances { cells, valid })
    }
}

/// Says which rows are valid, and checks that those have the length `dim`, which the first one sets.
fn validate(metric: Metric, rows: &dyn Rows, dim: &mut Option<usize>) -> Result<Vec<bool>> {
    let indices = (0..rows.count()).into_par_iter().with_min_len(1024);
    let valid: Vec<bool> = indices
        .map(|index| metric.is_valid(rows.row(index)))
        .collect();
    for index in (0..valid.len()).filter(|&index| valid[index]) {
        let len = rows.row(index).len();
        metric.check_lengths(len, *dim.get_or_insert(len))?;
    }
    Ok(valid)
}

/// Rows among which the first valid one stands in for each invalid one, so that the heavy steps
/// need no masks.
#[derive(Clone, Copy)]
struct Valid<'a> {
    rows: &'a dyn Rows,
    valid: &'a [bool],
    first: Values<'a>,
}

impl<'a> Valid<'a> {
    fn new(rows: &'a dyn Rows, valid: &'a [bool]) -> Option<Self> {
        let first = rows.row(valid.iter().position(|&valid| valid)?);
        Some(Self { rows, valid, first })
    }

    fn element(&self) -> Element {
        self.first.element()
    }
}

impl Rows for Valid<'_> {
    fn count(&self) -> usize {
        self.valid.len()
    }

    fn row(&self, index: usize) -> Values<'_> {
        if self.valid[index] {
            self.rows.row(index)
        } else {
            self.first
        }
    }
}

#[derive(Clone, Copy)]
struct Matrix<'a> {
    metric: Metric,
    queries: Valid<'a>,
    base: Valid<'a>,
}

impl Matrix<'_> {
    fn dim(&self) -> usize {
        self.base.first.len()
    }

    /// The GPU's time is that of its copies: beside them, its arithmetic is small.
    fn saving(&self, is_resident: bool) -> Duration {
        const GPU_START_NANOS: f64 = 200e3;
        const BUS_BYTES_PER_NANO: f64 = 15.0;
        let (queries, base) = (self.queries.count() as f64, self.base.count() as f64);
        let cpu = queries * base * cpu::nanos_per_cell(self) / rayon::current_num_threads() as f64;
        let uploaded =
            (queries + if is_resident { 0.0 } else { base }) * self.base.first.bytes().len() as f64;
        let gpu = GPU_START_NANOS + (uploaded + queries * base * 4.0) / BUS_BYTES_PER_NANO;
        Duration::from_nanos((cpu - gpu) as u64)
    }
}

/// A point amid the embedded valid `rows`, or the origin if the metric has no embedding.
///
/// A product of rows measured from there loses few digits to cancellation, however far the data
/// lie from the origin. It is the median of a sample, which outliers do not move.
pub fn centre(metric: Metric, rows: &dyn Rows) -> Vec<f64> {
    const SAMPLE: usize = 31;
    let dim = rows.row(0).len();
    let Some(embedding) = metric.embedding() else {
        return vec![0.0; dim];
    };
    let mut sample = vec![0.0; SAMPLE * dim];
    for (index, image) in sample.chunks_mut(dim).enumerate() {
        embedding.apply(rows.row(index * rows.count() / SAMPLE), image);
    }
    let median = |k: usize| {
        let mut values: [f64; SAMPLE] = std::array::from_fn(|index| sample[index * dim + k]);
        *values.select_nth_unstable_by(SAMPLE / 2, f64::total_cmp).1
    };
    (0..dim).map(median).collect()
}
