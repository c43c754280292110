//! The best matches so far, which both devices add to.

use std::cmp::Ordering;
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
    held: AtomicUsize,
}

/// Unordered, and cut back to `k` whenever it reaches twice that.
struct List {
    matches: Vec<Match>,
    limit: f64,
}

impl Best {
    pub fn new(search: &Search, queries: usize) -> Self {
        let list = |_| {
            Mutex::new(List {
                matches: Vec::new(),
                limit: search.radius,
            })
        };
        Self {
            k: search.k,
            lists: (0..queries).map(list).collect(),
            held: AtomicUsize::new(0),
        }
    }

    /// Adds matches that were not offered before.
    pub fn offer(&self, query: usize, matches: &[Match]) {
        self.update(query, |list| {
            let within = matches.iter().filter(|found| found.distance <= list.limit);
            list.matches.reserve(within.clone().count());
            list.matches.extend(within);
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
        self.lists.len() > 1 && self.held.load(Relaxed) > MOST_MATCHES
    }

    /// How many lists make a share worth a thread of its own, if they hold `matches` in all.
    pub fn share(lists: usize, matches: usize) -> usize {
        (lists * PARALLEL_MATCHES).div_ceil(matches.max(1)).max(1)
    }

    pub fn finish(self) -> Vec<Vec<Match>> {
        let share = Self::share(self.lists.len(), self.held.into_inner());
        let sorted = |list: Mutex<List>| {
            let mut matches = list.into_inner().matches;
            matches.sort_unstable_by(nearer);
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
        if list.matches.len() != before {
            self.held
                .fetch_add(list.matches.len().wrapping_sub(before), Relaxed);
        }
        list.limit
    }
}

impl List {
    fn cut(&mut self, k: usize) {
        if self.matches.len() >= k {
            self.limit = self
                .matches
                .select_nth_unstable_by(k - 1, nearer)
                .1
                .distance;
            self.matches.truncate(k);
        }
    }
}

/// Adding zero makes -0 equal to 0.
fn nearer(a: &Match, b: &Match) -> Ordering {
    (a.distance + 0.0)
        .total_cmp(&(b.distance + 0.0))
        .then(a.row.cmp(&b.row))
}
