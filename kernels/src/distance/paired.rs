//! The distances of many pairs, row by row: the work behind the scalar functions.

use std::time::Duration;

use rayon::prelude::*;

use super::{Metric, gpu};
use crate::Result;
use crate::device::Job;
use crate::vectors::{Values, Vectors};

/// The rows of `left` against those of `right`. A side with one row is compared with every row of
/// the other; otherwise both have the same number.
#[derive(Clone, Copy, Debug)]
pub struct Pairs<'a> {
    pub left: Vectors<'a>,
    pub right: Vectors<'a>,
}

impl<'a> Pairs<'a> {
    fn len(&self) -> usize {
        if self.left.len() == 1 {
            self.right.len()
        } else {
            self.left.len()
        }
    }

    #[inline]
    fn get(&self, index: usize) -> (Values<'a>, Values<'a>) {
        let row = |side: &Vectors<'a>| side.row(if side.len() == 1 { 0 } else { index });
        (row(&self.left), row(&self.right))
    }

    /// The distance of each pair, with NaN where a vector is invalid.
    pub fn distances(self, job: &Job, metric: Metric) -> Result<Vec<f64>> {
        let metric = metric.simplest();
        let mut distances = vec![f64::NAN; self.len()];
        let mut lengths = (0..self.len())
            .map(|index| self.get(index))
            .map(|(a, b)| a.len().min(b.len()));
        let mut done = None;
        if let Some(dim) = lengths.find(|&dim| dim > 0 && metric.takes_dim(dim)) {
            if let Some(stream) = job.place(self.saving(metric, dim))? {
                match gpu::paired::distances(&stream, metric, self, dim, &mut distances) {
                    Ok(()) => done = Some(dim),
                    Err(error) => job.fall_back(error)?,
                }
            }
            done = done.or_else(|| self.on_cpu(metric, dim, &mut distances));
        }

        // Either device leaves the pairs of other lengths, and those that may be invalid.
        let is_dense = done.is_some_and(|dim| self.dense(dim).is_some());
        if is_dense
            && distances
                .iter()
                .fold(true, |all, distance| all & distance.is_finite())
        {
            return Ok(distances);
        }
        for (index, distance) in distances.iter_mut().enumerate() {
            if !(is_dense && distance.is_finite()) {
                let (a, b) = self.get(index);
                let settled = match done == Some(a.len()) && a.len() == b.len() {
                    true if distance.is_finite() => continue,
                    true => metric.settle(a, b, *distance),
                    false => metric.distance(a, b),
                };
                *distance = settled?.unwrap_or(f64::NAN);
            }
        }
        Ok(distances)
    }

    /// Light formulas take less time than sending their rows does, so only heavy ones gain. Every
    /// core is taken to be making such a call, and so to share the bus.
    fn saving(&self, metric: Metric, dim: usize) -> Duration {
        const CALL_NANOS: f64 = 150e3;
        const THREAD_BYTES_PER_NANO: f64 = 6.0;
        const BUS_BYTES_PER_NANO: f64 = 35.0;
        let threads = rayon::current_num_threads() as f64;
        let sides = [self.left, self.right].map(|side| side.len() * dim * side.element().size());
        let bytes = (sides[0] + sides[1] + self.len() * size_of::<f64>()) as f64;
        let gpu = CALL_NANOS + bytes / THREAD_BYTES_PER_NANO.min(BUS_BYTES_PER_NANO / threads);
        let cpu = self.len() as f64 * metric.cpu_nanos(dim);
        Duration::from_nanos(((cpu - gpu) / threads) as u64)
    }

    /// The values of both sides, if all their rows have the length `dim` and lie end to end.
    fn dense(&self, dim: usize) -> Option<[Values<'a>; 2]> {
        let values = |side: Vectors<'a>| Some(side.as_dense().filter(|dense| dense.1 == dim)?.0);
        Some([values(self.left)?, values(self.right)?])
    }

    /// Takes dense sides many rows at a time, and gives `dim` if they were so.
    fn on_cpu(self, metric: Metric, dim: usize, distances: &mut [f64]) -> Option<usize> {
        // Rows that are widened first should stay in the nearest cache.
        const BLOCK_VALUES: usize = 2048;
        // A table of long rows has too few batches to keep every partition's thread busy.
        const SHARED_VALUES: usize = 1 << 23;
        let (sides, rows) = (self.dense(dim)?, BLOCK_VALUES.div_ceil(dim));
        let evaluate = |(block, out): (usize, &mut [f64])| {
            let start = block * rows * dim;
            let [a, b] = sides.map(|side| match side.len() == dim {
                true => side,
                false => side.slice(start..start + out.len() * dim),
            });
            metric.evaluate_rows(&a, &b, dim, out);
        };
        match distances.len() * dim >= SHARED_VALUES {
            true => distances
                .par_chunks_mut(rows)
                .enumerate()
                .for_each(evaluate),
            false => distances.chunks_mut(rows).enumerate().for_each(evaluate),
        }
        Some(dim)
    }
}
