//! The CPU's candidates: scores go in, and the rows that might be among the nearest are measured.
//! `bound.rs` explains the scores.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use rayon::prelude::*;

use super::bound::{Bound, Frame, QUERY_SIZE, largest};
use super::{Batch, Match};
use crate::Result;
use crate::distance::Metric;
use crate::primitives::prefetch;
use crate::vectors::Values;

/// Rows with a greater squared norm are outliers; no score of the others can overflow.
const MOST_SQUARED_NORM: f32 = 1e36;
/// Scores are compared with the threshold this many at a time.
pub(crate) const LANES: usize = 64;
/// Under a radius, a query's candidates are measured once there are this many.
const MOST_WAITING: usize = 512;
const PREFETCHED_ROWS: usize = 16;
/// Preparing or finishing fewer queries is not worth another thread.
const TASK_QUERIES: usize = 4;

pub(crate) struct Sieve<'a> {
    batch: &'a Batch<'a>,
    /// The batch's number of the first query.
    first: usize,
    frame: &'a Frame,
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
    /// Once k copies of the query are found, only a lower row than this can displace one. Until then it is 0,
    /// which stands for 2^32.
    rows_end: AtomicU32,
    candidates: Mutex<Vec<Candidate>>,
}

struct Candidate {
    score: f32,
    /// The score, less what may be owed to the row's slack.
    assured: f32,
    row: u32,
}

impl<'a> Sieve<'a> {
    /// Starts a range of the batch's queries from their limits so far.
    pub fn new(
        batch: &'a Batch<'a>,
        queries: Range<usize>,
        valid: &[bool],
        frame: &'a Frame,
        bound: Bound,
    ) -> Self {
        let mut rounded = vec![0.0; queries.len() * batch.dim];
        let mut sieve = Self {
            batch,
            first: queries.start,
            frame,
            bound,
            rounded: Vec::new(),
            queries: Vec::new(),
        };
        let each = rounded
            .par_chunks_mut(batch.dim)
            .zip(queries)
            .with_min_len(16 * TASK_QUERIES);
        let prepare = |image: &mut Vec<f64>, (rounded, query): (_, usize)| match valid[query] {
            true => sieve.prepare(query, image, rounded),
            false => Query {
                threshold: f32::NAN.to_bits().into(),
                ..Query::default()
            },
        };
        sieve.queries = each.map_init(|| vec![0.0; batch.dim], prepare).collect();
        Self { rounded, ..sieve }
    }

    /// The operand of some queries.
    pub fn rounded(&self, queries: Range<usize>) -> &[f32] {
        &self.rounded[(queries.start - self.first) * self.batch.dim..]
            [..queries.len() * self.batch.dim]
    }

    /// Asks for a query's operand and state, which another core may have had last.
    pub fn prefetch(&self, query: usize) {
        prefetch(&raw const self.queries[query - self.first]);
        prefetch_start(bytemuck::cast_slice(self.rounded(query..query + 1)));
    }

    /// What a query multiplies the rows' biases by.
    pub fn weight(&self, query: usize) -> f32 {
        match self.is_dot() {
            true => self.queries[query - self.first].norm as f32,
            false => 1.0,
        }
    }

    /// Takes a query's products with some rows. There is a multiple of [`LANES`] of them.
    pub fn admit(
        &self,
        index: usize,
        products: &[f32],
        biases: &[f32],
        row_of: impl Fn(usize) -> u32,
    ) -> Result<()> {
        let (search, query, weight) = (
            self.batch.search,
            &self.queries[index - self.first],
            self.weight(index),
        );
        let room = self.room();
        let mut next = 0;
        while let Some((start, mut passed)) =
            next_passing(products, biases, weight, query.threshold(), next)
        {
            let mut candidates = query.candidates.lock();
            let last_row = query.rows_end.load(Relaxed).wrapping_sub(1);
            while passed != 0 {
                let column = start + passed.trailing_zeros() as usize;
                passed &= passed - 1;
                let row = row_of(column);
                if row > last_row {
                    continue;
                }
                let bias = weight * biases[column];
                let score = products[column] + bias;
                let assured = match bias {
                    f32::INFINITY => f32::NEG_INFINITY,
                    _ if self.is_dot() => products[column] - bias,
                    _ => score,
                };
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
                    if let Some(last) = self.batch.best.tighten(index)
                        && last.distance == 0.0
                        && !self.is_dot()
                    {
                        query.rows_end.store(last.row as u32 + 1, Relaxed);
                    }
                    self.narrow(index, query);
                }
            } else if search.radius.is_finite() && candidates.len() >= MOST_WAITING {
                // However large k is, matches must be counted as they gather.
                self.settle(index, &mut candidates)?;
            }
            next = start + LANES;
        }
        Ok(())
    }

    /// Measures the candidates that are left.
    pub fn finish(&self) -> Result<()> {
        let each = self
            .queries
            .par_iter()
            .enumerate()
            .with_min_len(TASK_QUERIES);
        each.try_for_each(|(index, query)| {
            self.batch.job.check()?;
            let mut candidates = query.candidates.lock();
            self.tighten(query, &mut candidates);
            self.settle(self.first + index, &mut candidates)
        })
    }

    /// With room for twice k, a selection is paid for by the k candidates before it.
    fn room(&self) -> usize {
        2 * self.batch.search.k + 32
    }

    fn is_dot(&self) -> bool {
        self.batch.search.metric == Metric::Dot
    }

    fn prepare(&self, index: usize, image: &mut [f64], rounded: &mut [f32]) -> Query {
        let mut query = Query::default();
        // Growing it later would take a lock in another thread's heap.
        (query.candidates.get_mut()).reserve((self.room() + LANES).min(2 * LANES));
        self.frame.embed(self.batch.queries.row(index), image);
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

    /// Raises the threshold to what the k-th best score allows, and drops the candidates below it.
    fn tighten(&self, query: &Query, candidates: &mut Vec<Candidate>) {
        let k = self.batch.search.k;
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
        let reach = self.frame.reach(self.batch.best.limit(index));
        query.raise(match self.is_dot() {
            true => (-reach * query.gain - query.offset) * self.frame.scale,
            false => self.bound.floor(query.norm, reach),
        });
    }

    fn settle(&self, index: usize, candidates: &mut Vec<Candidate>) -> Result<()> {
        for candidate in candidates.iter().take(PREFETCHED_ROWS) {
            prefetch_start(self.batch.base.row(candidate.row as usize).bytes());
        }
        let rows = candidates.drain(..).map(|candidate| candidate.row as usize);
        self.batch.measure(
            index,
            rows.map(|row| (row, self.batch.base.row(row))),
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

/// The processor finds the rest of a long row by itself.
fn prefetch_start(bytes: &[u8]) {
    (bytes.iter().step_by(64).take(8)).for_each(|byte| prefetch(byte));
}

/// Writes (image − centre)·scale and returns its squared norm, or writes zeros for an outlier.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(crate) fn round(image: &[f64], centre: &[f64], scale: f64, rounded: &mut [f32]) -> Option<f32> {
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

impl Batch<'_> {
    /// Offers the rows to the query's list, at their true distances.
    pub fn measure<'v>(
        &self,
        query: usize,
        rows: impl Iterator<Item = (usize, Values<'v>)>,
        matches: &mut Vec<Match>,
    ) -> Result<()> {
        let vector = self.queries.row(query);
        matches.clear();
        for (row, values) in rows {
            let distance = self.search.metric.distance(vector, values)?;
            matches.extend(distance.map(|distance| Match { distance, row }));
        }
        self.best.offer(query, matches);
        Ok(())
    }
}

/// The first run of [`LANES`] scores, from `start` on, in which any passes, with a bit for each that does.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(crate) fn next_passing(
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
