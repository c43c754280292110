//! The matrix on the CPU, in blocks that stay in the cache: by a matrix product where the metric is
//! one, and pair by pair otherwise.

use gemm::{Parallelism, gemm};
use rayon::prelude::*;

use super::{Matrix, Rows, centre};
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::vectors::Values;

/// The rows and columns of a block.
const BLOCK: usize = 256;
/// The base rows of a block that are compared with each query in turn.
const STRIP_BYTES: usize = 24 << 10;
/// With fewer queries, preparing the base for a product costs more than the product saves.
const LEAST_PRODUCT_QUERIES: usize = 8;
/// A product's operands take this many values a row of each thread's memory, at most.
const MOST_PRODUCT_DIM: usize = 1 << 14;

fn is_product(matrix: &Matrix<'_>) -> bool {
    matrix.metric.is_product()
        && matrix.queries.count() >= LEAST_PRODUCT_QUERIES
        && matrix.dim() <= MOST_PRODUCT_DIM
}

/// About how long one thread takes.
pub(super) fn nanos_per_cell(matrix: &Matrix<'_>) -> f64 {
    match is_product(matrix) {
        true => 2.0 + 0.05 * matrix.dim() as f64,
        false => matrix.metric.cpu_nanos(matrix.dim()),
    }
}

pub(super) fn fill(job: &Job, matrix: Matrix<'_>, cells: &mut [f32]) -> Result<()> {
    let columns = matrix.base.count();
    let centre = is_product(&matrix).then(|| centre(matrix.metric, &matrix.base));
    cells
        .par_chunks_mut(BLOCK * columns)
        .enumerate()
        .try_for_each(|(band, cells)| {
            let queries = block_rows(&matrix.queries, band);
            let left = centre
                .as_ref()
                .map(|centre| Embedded::new(matrix.metric, &queries, centre));
            let mut blocks: Vec<Vec<&mut [f32]>> =
                (0..columns.div_ceil(BLOCK)).map(|_| Vec::new()).collect();
            for row in cells.chunks_mut(columns) {
                blocks
                    .iter_mut()
                    .zip(row.chunks_mut(BLOCK))
                    .for_each(|(block, run)| block.push(run));
            }
            blocks
                .into_par_iter()
                .enumerate()
                .try_for_each(|(index, mut block)| {
                    job.check()?;
                    let base = block_rows(&matrix.base, index);
                    match left.as_ref().zip(centre.as_ref()) {
                        Some((left, centre)) => left.multiply(
                            matrix.metric,
                            &Embedded::new(matrix.metric, &base, centre),
                            &mut block,
                        ),
                        None => block.iter_mut().for_each(|run| run.fill(f32::NAN)),
                    }
                    settle(matrix.metric, &queries, &base, &mut block)
                })
        })
}

fn block_rows(rows: &dyn Rows, block: usize) -> Vec<Values<'_>> {
    (block * BLOCK..rows.count())
        .take(BLOCK)
        .map(|index| rows.row(index))
        .collect()
}

/// Computes each NaN cell by the metric's formula.
fn settle(
    metric: Metric,
    queries: &[Values<'_>],
    base: &[Values<'_>],
    block: &mut [&mut [f32]],
) -> Result<()> {
    let width = STRIP_BYTES.div_ceil(base[0].bytes().len());
    for (strip, base) in base.chunks(width).enumerate() {
        for (&query, run) in queries.iter().zip(&mut *block) {
            for (cell, &row) in run[strip * width..]
                .iter_mut()
                .zip(base)
                .filter(|(cell, _)| cell.is_nan())
            {
                *cell = metric.distance(query, row)?.unwrap_or(f64::NAN) as f32;
            }
        }
    }
    Ok(())
}

/// Rows that are embedded and centred, with their squared lengths.
struct Embedded {
    values: Vec<f64>,
    squares: Vec<f64>,
}

impl Embedded {
    fn new(metric: Metric, rows: &[Values<'_>], centre: &[f64]) -> Self {
        let mut values = vec![0.0; rows.len() * centre.len()];
        let embed = |(&row, image): (&Values<'_>, &mut [f64])| {
            match metric.embedding() {
                Some(embedding) => embedding.apply(row, image),
                None => row.write_f64(image),
            }
            image
                .iter_mut()
                .zip(centre)
                .for_each(|(value, centre)| *value -= centre);
            -Metric::Dot.evaluate(Values::F64(image), Values::F64(image))
        };
        let squares = rows
            .iter()
            .zip(values.chunks_mut(centre.len()))
            .map(embed)
            .collect();
        Self { values, squares }
    }

    /// Writes the distances to the rows of `right`, or NaN where cancellation or range leaves doubt.
    fn multiply(&self, metric: Metric, right: &Self, block: &mut [&mut [f32]]) {
        let (rows, columns) = (self.squares.len(), right.squares.len());
        let dim = self.values.len() / rows;
        let mut products = vec![0.0; rows * columns];
        let (out, a, b) = (
            products.as_mut_ptr(),
            self.values.as_ptr(),
            right.values.as_ptr(),
        );
        let (width, depth) = (columns as isize, dim as isize);
        // SAFETY: the sizes and strides are those of the three row-major matrices.
        unsafe {
            gemm(
                rows,
                columns,
                dim,
                out,
                1,
                width,
                false,
                a,
                1,
                depth,
                b,
                depth,
                1,
                0.0,
                1.0,
                false,
                false,
                false,
                Parallelism::None,
            );
        }
        let (embedding, doubt) = (metric.embedding(), dim as f64 * f64::EPSILON * 1e6);
        for ((run, products), &own) in block
            .iter_mut()
            .zip(products.chunks(columns))
            .zip(&self.squares)
        {
            for ((cell, &product), &other) in run.iter_mut().zip(products).zip(&right.squares) {
                let (lengths, squared) = (own + other, own + other - 2.0 * product);
                *cell = match embedding {
                    Some(embedding) if squared > lengths * doubt + 1e-18 && squared.is_finite() => {
                        embedding.distance(squared) as f32
                    }
                    None if product.is_finite() => (0.0 - product) as f32,
                    _ => f32::NAN,
                };
            }
        }
    }
}
