//! The exact search on the CPU: a single-precision product, tile by tile, finds the candidates.

use std::ops::Range;

use rayon::prelude::*;

use super::bound::{Bound, Frame, MOST_DIM};
use super::exact::Batch;
use super::sieve::{LANES, Sieve, round};
use super::{Group, Precision, Search, pieces};
use crate::Result;
use crate::distance::Metric;
use crate::primitives::Shuffle;

/// A tile of the base, and its scores for this many queries, stay in a core's own cache.
const TILE_QUERIES: usize = 240;
const TILE_ROWS: usize = 512;
/// Very long rows make shorter tiles.
const MOST_TILE_VALUES: usize = 1 << 21;
const DIRECT_TILE_BYTES: usize = 128 << 10;
/// Each thread gets about this many tasks, so that all finish together.
const TASKS_PER_THREAD: usize = 8;

/// Whether the group is searched by a product, and not by measuring every pair.
pub(super) fn scans(search: &Search, group: &Group, dim: usize) -> bool {
    let pays =
        group.queries.len() >= 8 && group.rows.len() >= 128.max(4 * search.k.min(group.rows.len()));
    let within_radius =
        group.queries.len() >= 8 && group.rows.len() >= 128 && search.radius.is_finite();
    search.is_product()
        && dim <= MOST_DIM
        && (pays || within_radius || search.precision != Precision::Auto)
}

pub(super) fn search(batch: &Batch<'_>, valid_queries: &[bool], valid_rows: &[bool]) -> Result<()> {
    let cpu = Cpu {
        batch,
        valid_queries,
        valid_rows,
    };
    batch
        .groups
        .par_iter()
        .try_for_each(|group| match scans(batch.search, group, batch.dim) {
            true => cpu.scan(group),
            false => cpu.measure_all(group),
        })
}

struct Cpu<'a> {
    batch: &'a Batch<'a>,
    valid_queries: &'a [bool],
    valid_rows: &'a [bool],
}

impl Cpu<'_> {
    /// Calls `visit` on all threads, for tiles that cover the group. Rows come in shuffled runs, so
    /// that thresholds tighten early even if the base is sorted.
    fn for_each_tile<S: Default>(
        &self,
        group: &Group,
        tile_rows: usize,
        visit: impl Fn(&mut S, Range<usize>, Range<usize>) -> Result<()> + Sync,
    ) -> Result<()> {
        let runs = group.rows.len().div_ceil(tile_rows);
        let tasks = rayon::current_num_threads() * TASKS_PER_THREAD;
        let share = group
            .queries
            .len()
            .div_ceil(tasks.div_ceil(runs))
            .max(TILE_QUERIES / 4);
        let shares: Vec<_> = pieces(group.queries.clone(), share).collect();
        let shuffle = Shuffle::new(0..runs);
        (0..runs * shares.len())
            .into_par_iter()
            .try_for_each_init(S::default, |scratch, task| {
                self.batch.job.check()?;
                if self.batch.best.is_crowded() {
                    return Ok(());
                }
                let first = group.rows.start + shuffle.at(task % runs) * tile_rows;
                visit(
                    scratch,
                    shares[task / runs].clone(),
                    first..group.rows.end.min(first + tile_rows),
                )
            })
    }

    fn measure_all(&self, group: &Group) -> Result<()> {
        let Batch { base, dim, job, .. } = self.batch;
        let tile_rows = (DIRECT_TILE_BYTES / (dim * base.element().size())).clamp(1, 4 * TILE_ROWS);
        self.for_each_tile(group, tile_rows, |matches, queries, rows| {
            let rows: Vec<_> = rows
                .filter(|&row| self.valid_rows[row])
                .map(|row| (row, base.row(row)))
                .collect();
            for query in queries.filter(|&query| self.valid_queries[query]) {
                job.check()?;
                self.batch.measure(query, rows.iter().copied(), matches)?;
            }
            Ok(())
        })
    }
}

#[derive(Default)]
struct Tile {
    image: Vec<f64>,
    rounded: Vec<f32>,
    /// What a row adds to its products: −‖b̂‖²/2 or its slack; infinity for an outlier, and NaN,
    /// which passes no threshold, for an invalid row or padding.
    biases: Vec<f32>,
    products: Vec<f32>,
}

impl Cpu<'_> {
    /// Searches one group by a product.
    fn scan(&self, group: &Group) -> Result<()> {
        let Batch {
            job,
            search,
            base,
            dim,
            ..
        } = *self.batch;
        let frame = Frame::fit(search.metric, base, group.rows.clone(), dim);
        let bound = Bound::single(&frame);
        let sieve = Sieve::new(
            self.batch,
            group.queries.clone(),
            self.valid_queries,
            &frame,
            bound,
        );
        let tile_rows = TILE_ROWS.min(MOST_TILE_VALUES / dim);
        self.for_each_tile(group, tile_rows, |tile, queries, rows| {
            self.load(&frame, bound, tile, rows.clone());
            let width = tile.biases.len();
            for queries in pieces(queries, TILE_QUERIES) {
                job.check()?;
                tile.products.resize(queries.len() * width, 0.0);
                multiply(
                    sieve.rounded(queries.clone()),
                    &tile.rounded,
                    dim,
                    &mut tile.products,
                );
                for (query, products) in queries.zip(tile.products.chunks(width)) {
                    sieve.admit(query, products, &tile.biases, |column| {
                        (rows.start + column) as u32
                    })?;
                }
            }
            Ok(())
        })?;
        sieve.finish()
    }

    fn load(&self, frame: &Frame, bound: Bound, tile: &mut Tile, rows: Range<usize>) {
        let Batch {
            search, base, dim, ..
        } = *self.batch;
        tile.image.resize(dim, 0.0);
        tile.rounded.resize(rows.len() * dim, 0.0);
        tile.biases.clear();
        for (row, rounded) in rows.clone().zip(tile.rounded.chunks_mut(dim)) {
            if !self.valid_rows[row] {
                tile.biases.push(f32::NAN);
                continue;
            }
            frame.embed(base.row(row), &mut tile.image);
            let squared = round(&tile.image, &frame.centre, frame.scale, rounded);
            tile.biases
                .push(bound.bias(search.metric == Metric::Dot, squared));
        }
        tile.biases
            .resize(rows.len().next_multiple_of(LANES), f32::NAN);
    }
}

/// Writes each query's products with the rows to the start of its share of `products`.
pub(crate) fn multiply(queries: &[f32], rows: &[f32], dim: usize, products: &mut [f32]) {
    let (m, n) = (rows.len() / dim, queries.len() / dim);
    let width = products.len() / n;
    assert!(width >= m);
    let (products, rows, queries) = (products.as_mut_ptr(), rows.as_ptr(), queries.as_ptr());
    let (width, stride) = (width as isize, dim as isize);
    let serial = gemm::Parallelism::None;
    // SAFETY: the strides describe matrices of m x n, m x dim and dim x n within their slices.
    unsafe {
        gemm::gemm(
            m, n, dim, products, width, 1, false, rows, 1, stride, queries, stride, 1, 0.0, 1.0,
            false, false, false, serial,
        );
    }
}
