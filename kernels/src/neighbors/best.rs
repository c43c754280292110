//! The best matches so far, which both devices add to.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rayon::prelude::*;

use super::{Match, Search};

/// A batch of queries holds no more matches than this (512 MiB), unless it is a single query. Its
/// candidates take about as much again.
pub(super) const MOST_MATCHES: usize = 1 << 25;
/// A list may grow to this many times k, so that a selection is paid for by the matches before it.
pub(super) const SLACK: usize = 3;
/// Fewer matches than this are not worth waking other threads for.
const PARALLEL_MATCHES: usize = 1 << 14;

pub(crate) struct Best {
    k: usize,
    lists: Vec<Mutex<List>>,
    /// The matches in all the lists. Without a radius the size of the batch bounds them, uncounted.
    held: Option<AtomicUsize>,
}

/// Cut back to k whenever it reaches [`SLACK`] times that.
struct List {
    matches: Vec<Match>,
    limit: f64,
    is_sorted: bool,
}

impl Best {
    pub fn new(search: &Search, queries: usize) -> Self {
        let list = |_| {
            Mutex::new(List {
                matches: Vec::new(),
                limit: search.radius,
                is_sorted: true,
            })
        };
        Self {
            k: search.k,
            lists: (0..queries).map(list).collect(),
            held: (search.radius < f64::INFINITY).then(AtomicUsize::default),
        }
    }

    /// Adds matches that were not offered before.
    pub fn offer(&self, query: usize, matches: &[Match]) {
        self.update(query, |list| {
            list.matches
                .extend(matches.iter().filter(|found| found.distance <= list.limit));
            list.is_sorted = false;
        });
    }

    /// As [`Self::offer`], for matches that are in their order and within the radius.
    pub fn offer_sorted(&self, query: usize, matches: impl Iterator<Item = Match>) {
        self.update(query, |list| {
            let first = list.matches.len();
            list.matches.extend(matches.take(self.k));
            list.is_sorted = first == 0;
            if let Some(kth) = list.matches[first..].get(self.k - 1) {
                list.limit = list.limit.min(kth.distance);
            }
        });
    }

    /// A distance beyond which no row can be among the query's matches.
    pub fn limit(&self, query: usize) -> f64 {
        self.lists[query].lock().limit
    }

    /// Lowers the limit as far as the matches so far allow, and returns the k-th of them.
    pub fn tighten(&self, query: usize) -> Option<Match> {
        let mut last = None;
        self.update(query, |list| {
            list.cut(self.k);
            last = list.matches.get(self.k - 1).copied();
        });
        last
    }

    /// Whether the batch must be given up, and tried again with fewer queries.
    pub fn is_crowded(&self) -> bool {
        let is_over = |held: &AtomicUsize| held.load(Relaxed) > MOST_MATCHES;
        self.lists.len() > 1 && self.held.as_ref().is_some_and(is_over)
    }

    pub fn finish(self) -> Vec<Vec<Match>> {
        let mut lists: Vec<_> = self.lists.into_iter().map(Mutex::into_inner).collect();
        let mut unsorted: Vec<_> = lists.iter_mut().filter(|list| !list.is_sorted).collect();
        let matches: usize = unsorted.iter().map(|list| list.matches.len()).sum();
        let share = (unsorted.len() * PARALLEL_MATCHES).div_ceil(matches.max(1));
        unsorted
            .par_iter_mut()
            .with_min_len(share)
            .for_each(|list| {
                // The stable sort finds the runs that the GPU has sorted, and only merges them.
                list.matches.sort_by_key(place);
                list.matches.truncate(self.k);
            });
        lists.into_iter().map(|list| list.matches).collect()
    }

    fn update(&self, query: usize, change: impl FnOnce(&mut List)) {
        let mut list = self.lists[query].lock();
        let before = list.matches.len();
        change(&mut list);
        if list.matches.len() / SLACK >= self.k {
            list.cut(self.k);
        }
        if let Some(held) = self.held.as_ref().filter(|_| list.matches.len() != before) {
            held.fetch_add(list.matches.len().wrapping_sub(before), Relaxed);
        }
    }
}

impl List {
    fn cut(&mut self, k: usize) {
        if self.matches.len() >= k {
            self.limit = self
                .matches
                .select_nth_unstable_by_key(k - 1, place)
                .1
                .distance;
            self.matches.truncate(k);
            self.is_sorted = false;
        }
    }
}

/// Orders by distance and then by row, in one comparison. Adding zero makes -0 equal to 0.
fn place(found: &Match) -> u128 {
    let bits = (found.distance + 0.0).to_bits();
    let key = bits ^ ((bits.cast_signed() >> 63).cast_unsigned() | 1 << 63);
    u128::from(key) << 64 | found.row as u128
}
