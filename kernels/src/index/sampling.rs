//! Large batches, which are calibrated on a sample of their own queries.

use std::{panic, thread};

use rayon::prelude::*;

use super::Found;
use super::calibration::{Calibration, Depth, batch_depth, confirms};
use super::plan::{Queries, Searching, by_clusters, by_exact};
use crate::Result;
use crate::neighbors::Match;
use crate::primitives::Shuffle;

/// The share of the rows' neighbours that the check of a batch may overlook.
const REFERENCE_MISSES: f64 = 0.004;
/// A sample with fewer neighbours, as under a small radius, is too rough to choose by.
const LEAST_NEIGHBORS: usize = 96;
/// One thread sends a sample of this size, ahead of the batch.
const SAMPLE_VALUES: usize = 3 << 16;
/// A filter that passes this share of the rows, as deletes do, seldom changes the depth.
const MILD_SHARE: f64 = 0.75;

impl Searching<'_> {
    pub fn answer_large_batch(&self, queries: &Queries<'_>, expected: Depth) -> Result<Found> {
        let (count, lists) = (queries.rows.len(), self.index.layout.lists());
        let stored = self
            .index
            .calibration
            .as_ref()
            .filter(|_| self.trusts_stored() && expected.lists < lists);
        let (depth, loaded) = if let Some(stored) = stored {
            // The batch is scanned on the guess that it is like the rows, while a sample is searched deeper.
            let (sample, reference) = (self.sample(queries), self.reference(stored, expected));
            let deeper = |sample: &Queries<'_>| {
                self.load(sample)?
                    .search((reference.lists < lists).then_some(reference.lists))
            };
            let guess = || {
                let mut loaded = self.load(queries)?;
                loaded.scan(expected.lists).map(|found| (loaded, found))
            };
            let (truth, guessed) = side_by_side(|| queries.with_subset(&sample, deeper), guess);
            let ((loaded, found), truth) = (guessed?, truth?);
            let recall = share_found(&found, &sample, &truth)
                .map_or(expected.recall, |share| share * reference.recall);
            if confirms(recall, self.request.recall) {
                drop(loaded);
                return self.complete(queries, by_clusters(found, Depth { recall, ..expected }));
            }
            (self.calibrate(queries, expected), Ok(loaded))
        } else {
            side_by_side(|| self.calibrate(queries, expected), || self.load(queries))
        };
        let (mut loaded, depth) = (loaded?, depth?);
        if !self.scans(count, depth.lists) {
            return loaded.exact().map(by_exact);
        }
        let found = loaded.search((depth.lists < lists).then_some(depth.lists))?;
        drop(loaded);
        self.complete(queries, by_clusters(found, depth))
    }

    /// The depth that a sample of the queries needs. Its neighbours are found exactly: on real embeddings
    /// the deep ones thin out too slowly to be inferred from the rest.
    pub fn calibrate(&self, queries: &Queries<'_>, expected: Depth) -> Result<Depth> {
        let (lists, recall) = (self.index.layout.lists(), self.request.recall);
        let everything = Depth { lists, recall: 1.0 };
        if recall == 1.0 {
            return Ok(everything);
        }
        let least = if self.trusts_stored() {
            expected.lists
        } else {
            1
        };
        let ranks = |sample: &Queries<'_>| self.true_ranks(sample, Ok);
        let ranks = queries.with_subset(&self.sample(queries), ranks)?;
        Ok(match ranks.iter().map(Vec::len).sum() {
            ..LEAST_NEIGHBORS => self
                .index
                .calibration
                .as_ref()
                .map_or(everything, |_| expected),
            _ => batch_depth(&ranks, least..lists, recall),
        })
    }

    fn sample(&self, queries: &Queries<'_>) -> Vec<usize> {
        let count = queries.rows.len();
        let size = match self.index.calibration {
            Some(_) => (count / 24)
                .clamp(160, 1024)
                .min((SAMPLE_VALUES / self.index.dim).max(256)),
            None => 384,
        };
        // With few neighbours each, more queries are needed for the same error.
        let size = count.min(size * (8 / self.request.search.k).clamp(1, 4));
        let shuffle = Shuffle::new(0..count);
        (0..size).map(|step| shuffle.at(step)).collect()
    }

    /// A depth that finds nearly all the neighbours of queries that are like the rows.
    fn reference(&self, stored: &Calibration, expected: Depth) -> Depth {
        let (k, lists) = (
            (self.request.search.k as f64 / self.share()) as usize,
            self.index.layout.lists(),
        );
        let deep = stored.depth(
            k,
            1.0 - REFERENCE_MISSES.min(0.1 * (1.0 - self.request.recall)),
        );
        match deep.lists.max(3 * expected.lists) {
            depth if 3 * depth < lists => Depth {
                lists: depth,
                ..deep
            },
            _ => Depth { lists, recall: 1.0 },
        }
    }

    /// For each query, the ranks of the lists that hold its true neighbours, or those that `counted` leaves.
    pub fn true_ranks(
        &self,
        queries: &Queries<'_>,
        counted: impl Fn(Found) -> Result<Found>,
    ) -> Result<Vec<Vec<u32>>> {
        let homes = self
            .index
            .clusters
            .as_ref()
            .map_or(&[][..], |clusters| &clusters.homes);
        let (mut loaded, k) = (self.load(queries)?, self.request.search.k);
        let found = counted(loaded.exact()?)?;
        let others = |query: usize| {
            let own = queries.selves.map(|selves| selves[query]);
            let rows = found.rows[found.span(query)].iter();
            rows.filter(move |&&row| Some(row) != own)
                .take(k - usize::from(own.is_some()))
        };
        let mut lists = vec![0; found.len() * k];
        let each = lists
            .par_chunks_mut(k)
            .enumerate()
            .with_min_len((1 << 16) / k);
        let counts: Vec<_> = each
            .map(|(query, lists)| {
                lists
                    .iter_mut()
                    .zip(others(query))
                    .map(|(list, &row)| *list = homes[row as usize])
                    .count()
            })
            .collect();
        loaded.rank(&mut lists, k)?;
        Ok(lists
            .chunks(k)
            .zip(counts)
            .map(|(ranks, count)| ranks[..count].to_vec())
            .collect())
    }

    /// An answer for rows of the index, less each row and its copies. Those are found for nothing, so they
    /// say nothing of other queries.
    pub fn without_copies(&self, queries: &Queries<'_>, found: &Found) -> Result<Found> {
        let own = (0..found.len()).map(|query| queries.rows.row(query));
        let own = own.map(|row| Ok(self.index.metric.distance(row, row)?.unwrap_or(f64::NAN)));
        let own = own.collect::<Result<Vec<_>>>()?;
        let others = |query: usize, matches: &mut Vec<Match>| {
            let is_copy =
                |found: &Match| (found.distance - own[query]).abs() <= 1e-12 * own[query].abs();
            matches.extend(found.matches(query).filter(|found| !is_copy(found)));
        };
        Ok(Found::assemble(&found.valid_queries, found.report, others))
    }

    /// Whether the stored calibration is likely to hold for queries that are like the rows.
    fn trusts_stored(&self) -> bool {
        self.index.calibration.is_some() && self.share() >= MILD_SHARE
    }
}

/// The share of a sample's matches in `truth` that `found` has too, if there are enough to tell.
fn share_found(found: &Found, sample: &[usize], truth: &Found) -> Option<f64> {
    let hits = |(index, &query): (usize, &usize)| {
        let last = truth.distances[truth.span(index)].last();
        found.distances[found.span(query)].partition_point(|distance| Some(distance) <= last)
    };
    let hits: usize = sample.iter().enumerate().map(hits).sum();
    (truth.rows.len() >= LEAST_NEIGHBORS).then(|| hits as f64 / truth.rows.len() as f64)
}

/// Either may block on work that it gives rayon's pool. So neither is run there, and a thread of the pool
/// runs them in turn.
pub(super) fn side_by_side<A: Send, B>(
    first: impl Fn() -> A + Sync,
    second: impl FnOnce() -> B,
) -> (A, B) {
    thread::scope(|scope| {
        let spawn = || {
            thread::Builder::new()
                .name("cuda-sample".into())
                .spawn_scoped(scope, &first)
                .ok()
        };
        let (spawned, second) = (
            rayon::current_thread_index()
                .is_none()
                .then(spawn)
                .flatten(),
            second(),
        );
        let first = match spawned {
            Some(thread) => thread
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic)),
            None => first(),
        };
        (first, second)
    })
}
