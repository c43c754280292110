//! The best matches so far, which both devices add to.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rayon::prelude::*;

use super::{Match, Search};

/// A batch of queries holds no more matches than this (512 MiB), unless it is a single query.
pub(super) const MOST_MATCHES: usize = 1 << 25;
/// Fewer matches than this are not worth waking other threads for.
const PARALLEL_MATCHES: usize = 1 << 14;

pub(super) struct Best {
    k: usize,
    lists: Vec<Mutex<List>>,
    /// The matches in all the lists. Without a radius the size of the batch bounds them, uncounted.
    held: Option<AtomicUsize>,
}

/// Unordered, and cut back to `k` whenever it reaches twice that.
struct List {
    matches: Vec<Match>,
    limit: f64,
    /// Whether nothing was added since the last cut.
    is_cut: bool,
}

impl Best {
    pub fn new(search: &Search, queries: usize) -> Self {
        let list = |_| {
            Mutex::new(List {
                matches: Vec::new(),
                limit: search.radius,
                is_cut: true,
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
            let within = matches.iter().filter(|found| found.distance <= list.limit);
            let added = within.clone().count();
            list.matches
                .reserve_exact(if list.matches.is_empty() { added } else { 0 });
            list.matches.extend(within);
            list.is_cut &= added == 0;
            if list.matches.len() / 2 >= self.k {
                list.cut(self.k);
            }
        });
    }

    /// The distance beyond which no row can be among the query's matches.
    pub fn limit(&self, query: usize) -> f64 {
        self.update(query, |list| list.cut(self.k))
    }

    /// Whether the batch must be given up, and tried again with fewer queries.
    pub fn is_crowded(&self) -> bool {
        let is_over = |held: &AtomicUsize| held.load(Relaxed) > MOST_MATCHES;
        self.lists.len() > 1 && self.held.as_ref().is_some_and(is_over)
    }

    pub fn finish(mut self) -> Vec<Vec<Match>> {
        let matches: usize = self
            .lists
            .iter_mut()
            .map(|list| list.get_mut().matches.len())
            .sum();
        let share = (self.lists.len() * PARALLEL_MATCHES).div_ceil(matches.max(1));
        let sorted = |list: Mutex<List>| {
            let mut matches = list.into_inner().matches;
            matches.sort_unstable_by_key(place);
            matches.truncate(self.k);
            matches
        };
        self.lists
            .into_par_iter()
            .with_min_len(share)
            .map(sorted)
            .collect()
    }

    fn update(&self, query: usize, change: impl FnOnce(&mut List)) -> f64 {
        let mut list = self.lists[query].lock();
        let before = list.matches.len();
        change(&mut list);
        if let Some(held) = self.held.as_ref().filter(|_| list.matches.len() != before) {
            held.fetch_add(list.matches.len().wrapping_sub(before), Relaxed);
        }
        list.limit
    }
}

impl List {
    fn cut(&mut self, k: usize) {
        if !self.is_cut && self.matches.len() >= k {
            self.limit = self
                .matches
                .select_nth_unstable_by_key(k - 1, place)
                .1
                .distance;
            self.matches.truncate(k);
        }
        self.is_cut = true;
    }
}

/// Orders by distance and then by row, in one comparison. Adding zero makes -0 equal to 0.
fn place(found: &Match) -> u128 {
    let bits = (found.distance + 0.0).to_bits();
    let key = bits ^ ((bits.cast_signed() >> 63).cast_unsigned() | 1 << 63);
    u128::from(key) << 64 | found.row as u128
}
