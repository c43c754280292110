//! The exact search on the CPU: a single-precision product, tile by tile, finds the candidates.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use rayon::prelude::*;

use super::bound::{Bound, Frame, MOST_DIM, QUERY_SIZE, largest};
use super::exact::Batch;
use super::rows::Shuffle;
use super::{Group, Match, Precision, Search, pieces};
use crate::Result;
use crate::distance::Metric;
use crate::vectors::Values;

/// A tile of the base, and its scores for this many queries, stay in a core's own cache.
const TILE_QUERIES: usize = 240;
const TILE_ROWS: usize = 512;
/// Very long rows make shorter tiles.
const MOST_TILE_VALUES: usize = 1 << 21;
const DIRECT_TILE_BYTES: usize = 128 << 10;
/// Each thread gets about this many tasks, so that all finish together.
const TASKS_PER_THREAD: usize = 8;
/// Rows with a greater squared norm are outliers; no score of the others can overflow.
const MOST_SQUARED_NORM: f32 = 1e36;
/// Scores are compared with the threshold this many at a time.
const LANES: usize = 64;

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
            true => Scan::new(&cpu, group).run(),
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
                self.measure(query, rows.iter().copied(), matches)?;
            }
            Ok(())
        })
    }

    /// Offers the rows to the query's list, at their true distances.
    fn measure<'v>(
        &self,
        query: usize,
        rows: impl Iterator<Item = (usize, Values<'v>)>,
        matches: &mut Vec<Match>,
    ) -> Result<()> {
        let vector = self.batch.queries.row(query);
        matches.clear();
        for (row, values) in rows {
            let distance = self.batch.search.metric.distance(vector, values)?;
            matches.extend(distance.map(|distance| Match { distance, row }));
        }
        self.batch.best.offer(query, matches);
        Ok(())
    }
}

/// The search of one group by a product. `bound.rs` explains the scores.
struct Scan<'a> {
    cpu: &'a Cpu<'a>,
    group: &'a Group,
    frame: Frame,
    bound: Bound,
    /// The rounded queries, end to end.
    rounded: Vec<f32>,
    queries: Vec<Query>,
}

#[derive(Default)]
struct Query {
    norm: f64,
    /// Under `dot`: what the query was scaled by, and its product with the centre.
    gain: f64,
    offset: f64,
    /// Scores say nothing about an outlier's neighbours.
    is_outlier: bool,
    /// The bits of an `f32`. It rises only while `candidates` is locked.
    threshold: AtomicU32,
    candidates: Mutex<Vec<Candidate>>,
}

struct Candidate {
    score: f32,
    /// The score, less what may be owed to the row's slack.
    assured: f32,
    row: u32,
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

impl<'a> Scan<'a> {
    fn new(cpu: &'a Cpu<'a>, group: &'a Group) -> Self {
        let Batch {
            search, base, dim, ..
        } = *cpu.batch;
        let frame = Frame::fit(search.metric, base, group.rows.clone(), dim);
        let mut scan = Self {
            cpu,
            group,
            bound: Bound::single(&frame),
            frame,
            rounded: Vec::new(),
            queries: Vec::new(),
        };
        let mut rounded = vec![0.0; group.queries.len() * dim];
        let each = rounded
            .par_chunks_mut(dim)
            .zip(group.queries.clone())
            .with_min_len(TILE_QUERIES);
        let prepare = |image: &mut Vec<f64>, (rounded, query)| scan.prepare(query, image, rounded);
        scan.queries = each.map_init(|| vec![0.0; dim], prepare).collect();
        Self { rounded, ..scan }
    }

    fn is_dot(&self) -> bool {
        self.cpu.batch.search.metric == Metric::Dot
    }

    fn prepare(&self, index: usize, image: &mut [f64], rounded: &mut [f32]) -> Query {
        let mut query = Query::default();
        if !self.cpu.valid_queries[index] {
            query.threshold = f32::NAN.to_bits().into();
            return query;
        }
        self.frame.embed(self.cpu.batch.queries.row(index), image);
        let squared = if self.is_dot() {
            query.gain = QUERY_SIZE / largest(image.iter().copied());
            query.offset = image
                .iter()
                .zip(&self.frame.centre)
                .map(|(y, c)| y * query.gain * c)
                .sum();
            round(image, &vec![0.0; image.len()], query.gain, rounded)
        } else {
            round(image, &self.frame.centre, self.frame.scale, rounded)
        };
        query.is_outlier = squared.is_none();
        query.norm = squared.map_or(1.0, |squared| f64::from(squared).sqrt());
        query.threshold = f32::NEG_INFINITY.to_bits().into();
        self.narrow(index, &query);
        query
    }

    fn run(&self) -> Result<()> {
        let tile_rows = TILE_ROWS.min(MOST_TILE_VALUES / self.cpu.batch.dim);
        self.cpu
            .for_each_tile(self.group, tile_rows, |tile, queries, rows| {
                self.load(tile, rows.clone());
                pieces(queries, TILE_QUERIES)
                    .try_for_each(|queries| self.filter(tile, queries, rows.clone()))
            })?;
        let each = self.queries.par_iter().zip(self.group.queries.clone());
        each.try_for_each(|(query, index)| {
            let mut candidates = query.candidates.lock();
            self.tighten(query, &mut candidates);
            self.settle(index, &mut candidates)
        })
    }

    fn load(&self, tile: &mut Tile, rows: Range<usize>) {
        let Batch { base, dim, .. } = *self.cpu.batch;
        tile.image.resize(dim, 0.0);
        tile.rounded.resize(rows.len() * dim, 0.0);
        tile.biases.clear();
        for (row, rounded) in rows.clone().zip(tile.rounded.chunks_mut(dim)) {
            if !self.cpu.valid_rows[row] {
                tile.biases.push(f32::NAN);
                continue;
            }
            self.frame.embed(base.row(row), &mut tile.image);
            tile.biases.push(
                match round(&tile.image, &self.frame.centre, self.frame.scale, rounded) {
                    None => f32::INFINITY,
                    Some(squared) if self.is_dot() => {
                        self.bound.slack(f64::from(squared).sqrt()) as f32
                    }
                    Some(squared) => -0.5 * squared,
                },
            );
        }
        tile.biases
            .resize(rows.len().next_multiple_of(LANES), f32::NAN);
    }

    fn filter(&self, tile: &mut Tile, queries: Range<usize>, rows: Range<usize>) -> Result<()> {
        let Batch {
            job, search, dim, ..
        } = *self.cpu.batch;
        job.check()?;
        let first = queries.start - self.group.queries.start;
        let width = tile.biases.len();
        tile.products.resize(queries.len() * width, 0.0);
        multiply(
            &self.rounded[first * dim..][..queries.len() * dim],
            &tile.rounded,
            dim,
            &mut tile.products,
        );
        // With room for twice k, a selection is paid for by the k candidates before it.
        let room = 2 * search.k + 32;
        for ((query, index), products) in self.queries[first..]
            .iter()
            .zip(queries)
            .zip(tile.products.chunks(width))
        {
            let weight = if self.is_dot() {
                query.norm as f32
            } else {
                1.0
            };
            let mut next = 0;
            while let Some((start, mut passed)) =
                next_passing(products, &tile.biases, weight, query.threshold(), next)
            {
                let mut candidates = query.candidates.lock();
                while passed != 0 {
                    let column = start + passed.trailing_zeros() as usize;
                    passed &= passed - 1;
                    let bias = weight * tile.biases[column];
                    let score = products[column] + bias;
                    let assured = match bias {
                        f32::INFINITY => f32::NEG_INFINITY,
                        _ if self.is_dot() => products[column] - bias,
                        _ => score,
                    };
                    let row = (rows.start + column) as u32;
                    candidates.push(Candidate {
                        score,
                        assured,
                        row,
                    });
                }
                if candidates.len() >= room {
                    self.tighten(query, &mut candidates);
                    // Ties, or rows too close for single precision: only their distances can tell.
                    if candidates.len() > room / 4 * 3 {
                        self.settle(index, &mut candidates)?;
                        self.cpu.batch.best.tighten(index);
                        self.narrow(index, query);
                    }
                } else if search.radius.is_finite() && candidates.len() >= TILE_ROWS {
                    // However large k is, matches must be counted as they gather.
                    self.settle(index, &mut candidates)?;
                }
                next = start + LANES;
            }
        }
        Ok(())
    }

    /// Raises the threshold to what the k-th best score allows, and drops the candidates below it.
    fn tighten(&self, query: &Query, candidates: &mut Vec<Candidate>) {
        let k = self.cpu.batch.search.k;
        if candidates.len() < k {
            return;
        }
        let better = |a: &Candidate, b: &Candidate| b.assured.total_cmp(&a.assured);
        let kth = f64::from(candidates.select_nth_unstable_by(k - 1, better).1.assured);
        query.raise(match self.is_dot() {
            true => kth,
            false => self
                .bound
                .floor(query.norm, self.bound.reach(query.norm, kth)),
        });
        let threshold = query.threshold();
        candidates.retain(|candidate| candidate.score >= threshold);
    }

    /// Raises the threshold to what the radius and the matches so far allow.
    fn narrow(&self, index: usize, query: &Query) {
        let reach = self.frame.reach(self.cpu.batch.best.limit(index));
        query.raise(match self.is_dot() {
            true => (-reach * query.gain - query.offset) * self.frame.scale,
            false => self.bound.floor(query.norm, reach),
        });
    }

    fn settle(&self, index: usize, candidates: &mut Vec<Candidate>) -> Result<()> {
        let rows = candidates.drain(..).map(|candidate| candidate.row as usize);
        self.cpu.measure(
            index,
            rows.map(|row| (row, self.cpu.batch.base.row(row))),
            &mut Vec::new(),
        )
    }
}

impl Query {
    fn threshold(&self) -> f32 {
        f32::from_bits(self.threshold.load(Relaxed))
    }

    fn raise(&self, floor: f64) {
        let floor = (floor as f32).next_down();
        if floor > self.threshold() && !self.is_outlier {
            self.threshold.store(floor.to_bits(), Relaxed);
        }
    }
}

/// Writes (image − centre)·scale and returns its squared norm, or writes zeros for an outlier.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn round(image: &[f64], centre: &[f64], scale: f64, rounded: &mut [f32]) -> Option<f32> {
    for ((rounded, y), c) in rounded.iter_mut().zip(image).zip(centre) {
        *rounded = ((y - c) * scale) as f32;
    }
    let (chunks, rest) = rounded.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for chunk in chunks {
        sums = std::array::from_fn(|lane| sums[lane] + chunk[lane] * chunk[lane]);
    }
    let squared = sums.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>();
    if squared <= MOST_SQUARED_NORM {
        return Some(squared);
    }
    rounded.fill(0.0);
    None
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

/// The first run of [`LANES`] scores, from `start` on, in which any passes, with a bit for each that does.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn next_passing(
    products: &[f32],
    biases: &[f32],
    weight: f32,
    threshold: f32,
    start: usize,
) -> Option<(usize, u64)> {
    let runs = products[start..]
        .as_chunks::<LANES>()
        .0
        .iter()
        .zip(biases[start..].as_chunks::<LANES>().0);
    for (run, (products, biases)) in runs.enumerate() {
        let passes = |lane: usize| products[lane] + weight * biases[lane] >= threshold;
        if (0..LANES).fold(false, |any, lane| any | passes(lane)) {
            let passed = (0..LANES).fold(0, |bits, lane| bits | u64::from(passes(lane)) << lane);
            return Some((start + run * LANES, passed));
        }
    }
    None
}
