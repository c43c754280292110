//! One group's rows into a digest or into exact percentiles, on the CPU.

use std::collections::HashMap;
use std::f64::consts::FRAC_PI_2;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::domain::{Key, float_fraction, read_key};
use super::knots::{Knot, MIDDLE, partition_point};
use super::query::{Position, write_percentiles};
use super::{Digest, Domain};
use crate::primitives::partial_sort::{concatenate, select, sort_around};
use crate::primitives::rows::Layout;

/// Adding and subtracting this rounds a fraction to 30 bits. Sums of such fractions are exact, so
/// a gap's centre does not depend on the order of its rows.
const QUANTISER: f64 = (1 << 22) as f64;
/// A stop on the tables kept, in case a program asks for every size.
const MOST_SCALES: usize = 64;

/// How rows are to be cut.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cut {
    /// Up to this many distinct values are all kept.
    pub centroids: u32,
    /// Otherwise this many cells are, between one more knots. At least `centroids`.
    pub resolution: u32,
}

/// The arcsine scale: cut j of M lies at the fraction sin²(πj/2M) of the rows.
pub(super) fn scale(resolution: u32) -> Arc<[f64]> {
    static SCALES: LazyLock<Mutex<HashMap<u32, Arc<[f64]>>>> = LazyLock::new(Mutex::default);
    let fraction = |cut| {
        (FRAC_PI_2 * f64::from(cut) / f64::from(resolution))
            .sin()
            .powi(2)
    };
    let tabulate = || (0..resolution).map(fraction).chain([1.0]).collect();
    let mut scales = SCALES.lock();
    if scales.len() > MOST_SCALES {
        scales.clear();
    }
    Arc::clone(scales.entry(resolution).or_insert_with(tabulate))
}

fn cut_rank(fraction: f64, count: u64) -> u64 {
    match fraction {
        1.0 => count - 1,
        _ => ((fraction * count as i64 as f64) as i64 as u64).min(count - 1),
    }
}

/// Cuts groups one after another, reusing its memory.
pub(super) struct Cutter {
    domain: Domain,
    layout: Layout,
    positions: Vec<usize>,
    rows: Vec<u64>,
}

impl Cutter {
    pub(super) fn new(domain: Domain, layout: Layout) -> Self {
        Self {
            domain,
            layout,
            positions: Vec::new(),
            rows: Vec::new(),
        }
    }

    /// Appends the exact percentiles of the rows in `parts`.
    pub(super) fn answer(&mut self, parts: &[&[u64]], fractions: &[f64], values: &mut Vec<u64>) {
        let rows = room_for(parts, &mut self.rows);
        let sorted = if self.layout == Layout::KEY {
            let at = fractions
                .iter()
                .map(|&fraction| Position::new(fraction, rows.len() as u64));
            self.positions.clear();
            self.positions
                .extend(at.flat_map(|at| [at.low as usize, at.high as usize]));
            self.positions.sort_unstable();
            select(parts, &self.positions, rows);
            Sorted::new(self.layout, rows)
        } else {
            Sorted::sort(self.layout, parts, rows)
        };
        let key_at = |rank| sorted.key(sorted.index_at(rank));
        write_percentiles(self.domain, fractions, sorted.count(), key_at, values);
    }

    /// The digest of the rows in `parts`.
    pub(super) fn digest(&mut self, parts: &[&[u64]], cut: Cut, centres: bool) -> Digest {
        let (domain, keep) = (self.domain, cut.centroids as usize);
        let rows = room_for(parts, &mut self.rows);
        if self.layout == Layout::KEY && starts_with_more_than(parts, keep, rows) {
            let scale = scale(cut.resolution);
            self.positions.clear();
            self.positions.extend(
                scale
                    .iter()
                    .map(|&at| cut_rank(at, rows.len() as u64) as usize),
            );
            sort_around(parts, &self.positions, rows);
            // With the layout as a constant, keys are compared as single words.
            let sorted = Sorted::new(Layout::KEY, rows);
            return sorted.digest(domain, cut, &sorted.runs_at(&scale), centres);
        }
        let sorted = Sorted::sort(self.layout, parts, rows);
        let runs = sorted
            .all_runs(keep)
            .unwrap_or_else(|| sorted.runs_at(&scale(cut.resolution)));
        sorted.digest(domain, cut, &runs, centres)
    }
}

/// As many words of `buffer` as the parts have.
fn room_for<'a>(parts: &[&[u64]], buffer: &'a mut Vec<u64>) -> &'a mut [u64] {
    let len = parts.iter().map(|part| part.len()).sum();
    buffer.resize(buffer.len().max(len), 0);
    &mut buffer[..len]
}

/// Whether the first few keys already show more than `most` distinct values. `spare` is as long as the keys.
fn starts_with_more_than(parts: &[&[u64]], most: usize, spare: &mut [u64]) -> bool {
    if spare.len() < 4 * most {
        return false;
    }
    // Keys that land on different bits are different, and few of those that differ share a bit.
    let bits = (32 * most)
        .next_power_of_two()
        .min(64 * spare.len())
        .ilog2();
    let seen = &mut spare[..1 << (bits - 6)];
    seen.fill(0);
    let mut is_new = |key: &&u64| {
        let bit = (*key ^ *key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits);
        let word = &mut seen[bit as usize / 64];
        std::mem::replace(word, *word | 1 << (bit % 64)) >> (bit % 64) & 1 == 0
    };
    parts
        .iter()
        .copied()
        .flatten()
        .take(4 * most)
        .filter(&mut is_new)
        .nth(most)
        .is_some()
}

/// Rows that are sorted, at least around the places that are read. Weights are running sums.
#[derive(Clone, Copy)]
struct Sorted<'a> {
    layout: Layout,
    words: &'a [u64],
    len: usize,
}

impl<'a> Sorted<'a> {
    #[inline(always)]
    fn new(layout: Layout, words: &'a [u64]) -> Self {
        let len = words.len() / layout.words();
        Self { layout, words, len }
    }

    fn sort(layout: Layout, parts: &[&[u64]], words: &'a mut [u64]) -> Self {
        concatenate(parts, words);
        layout.sort(words);
        if layout.payload_words > 0 {
            let mut sum = 0;
            for row in words.chunks_exact_mut(layout.words()) {
                sum += row[layout.key_words];
                row[layout.key_words] = sum;
            }
        }
        Self::new(layout, words)
    }

    #[inline(always)]
    fn key(self, index: usize) -> Key {
        read_key(&self.words[index * self.layout.words()..][..self.layout.key_words])
    }

    #[inline(always)]
    fn rows_before(self, index: usize) -> u64 {
        match self.layout.payload_words > 0 && index > 0 {
            true => self.words[index * self.layout.words() - 1],
            false => index as u64,
        }
    }

    fn count(self) -> u64 {
        self.rows_before(self.len)
    }

    #[inline(always)]
    fn index_at(self, rank: u64) -> usize {
        match self.layout.payload_words {
            0 => rank as usize,
            _ => partition_point(0..self.len, |index| self.rows_before(index + 1) <= rank),
        }
    }

    /// The rows equal to the one at `index`. Most runs are one row, which the neighbours show.
    #[inline(always)]
    fn run(self, index: usize) -> (usize, usize) {
        let key = self.key(index);
        let start = match index > 0 && self.key(index - 1) == key {
            true => partition_point(0..index, |other| self.key(other) < key),
            false => index,
        };
        let end = match index + 1 < self.len && self.key(index + 1) == key {
            true => partition_point(index..self.len, |other| self.key(other) <= key),
            false => index + 1,
        };
        (start, end)
    }

    /// Every run, unless there are more than `most`.
    fn all_runs(self, most: usize) -> Option<Vec<(usize, usize)>> {
        let next = |run: &(usize, usize)| (run.1 < self.len).then(|| self.run(run.1));
        let runs = std::iter::successors(Some(self.run(0)), next);
        Some(runs.take(most + 1).collect::<Vec<_>>()).filter(|runs| runs.len() <= most)
    }

    /// The runs that hold a cut.
    #[inline(always)]
    fn runs_at(self, scale: &[f64]) -> Vec<(usize, usize)> {
        let mut runs = Vec::with_capacity(scale.len().min(self.len));
        let (count, mut next) = (self.count(), 0);
        for &fraction in scale {
            let rank = cut_rank(fraction, count);
            if rank >= self.rows_before(next) {
                let index = match self.layout.payload_words {
                    0 => rank as usize,
                    _ => (next..self.len)
                        .find(|index| self.rows_before(index + 1) > rank)
                        .unwrap_or(next),
                };
                let run = self.run(index);
                runs.push(run);
                next = run.1;
            }
        }
        runs
    }

    /// A knot for each run.
    #[inline(always)]
    fn digest(self, domain: Domain, cut: Cut, runs: &[(usize, usize)], centres: bool) -> Digest {
        let mut digest = Digest::empty(domain, cut.centroids, runs.len());
        for (index, &(start, end)) in runs.iter().enumerate() {
            let next = runs.get(index + 1).map_or(end, |run| run.0);
            digest.push(Knot {
                key: self.key(start),
                below: self.rows_before(start),
                upto: self.rows_before(end),
                centre: if centres && end < next {
                    self.centre(domain, end, next)
                } else {
                    MIDDLE
                },
            });
        }
        digest
    }

    /// The mean of the rows `start..end`, as a fraction of the way between their neighbours.
    fn centre(self, domain: Domain, start: usize, end: usize) -> f64 {
        let (low, high) = (self.key(start - 1), self.key(end));
        let quantise = |fraction: f64| fraction + QUANTISER - QUANTISER;
        let sum: f64 = if domain == Domain::Float && self.layout == Layout::KEY {
            let fraction = |&key| quantise(float_fraction(low.as_u64(), high.as_u64(), key));
            self.words[start..end].iter().map(fraction).sum()
        } else {
            let moment = |index| {
                let weight = self.rows_before(index + 1) - self.rows_before(index);
                weight as f64 * quantise(domain.fraction(low, high, self.key(index)))
            };
            (start..end).map(moment).sum()
        };
        (sum / (self.rows_before(end) - self.rows_before(start)) as f64).min(1.0)
    }
}
