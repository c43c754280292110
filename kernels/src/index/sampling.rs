//! Large batches, which are calibrated on a sample of their own queries.

use std::{panic, thread};

use rayon::prelude::*;

use super::Found;
use super::calibration::{Depth, batch_depth, confirms};
use super::plan::{Queries, Searching, by_clusters, by_exact};
use crate::Result;
use crate::neighbors::Shuffle;

/// A sample's true neighbours are first looked for this many times as deep as the search is expected to go.
const REFERENCE_DEPTH: usize = 5;
/// A sample with fewer neighbours, as under a small radius, is too rough to choose by.
const LEAST_NEIGHBORS: usize = 96;
/// One thread sends a sample of this size, ahead of the batch.
const SAMPLE_VALUES: usize = 3 << 16;
/// A filter that passes this share of the rows, as deletes do, seldom changes the depth.
const MILD_SHARE: f64 = 0.75;

impl Searching<'_> {
    pub fn answer_large_batch(&self, queries: &Queries<'_>, expected: Depth) -> Result<Found> {
        let (count, lists) = (queries.rows.len(), self.index.layout.lists());
        let (depth, loaded) = if self.trusts_stored() && expected.lists < lists {
            // The batch is scanned on the guess that it is like the rows, while a sample is searched deeper.
            let sample = self.sample(queries);
            let deeper = |sample: &Queries<'_>| self.load(sample)?.search(self.reference(expected));
            let guess = || {
                let mut loaded = self.load(queries)?;
                loaded.scan(expected.lists).map(|found| (loaded, found))
            };
            let (truth, guessed) = side_by_side(|| queries.with_subset(&sample, deeper), guess);
            let ((loaded, found), truth) = (guessed?, truth?);
            let recall = share_found(&found, &sample, &truth).unwrap_or(expected.recall);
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

    /// The depth that a sample of the queries needs.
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
        queries.with_subset(&self.sample(queries), |sample| {
            let mut seen = self.reference(expected);
            loop {
                let ranks = self.true_ranks(sample, seen)?;
                if ranks.iter().map(Vec::len).sum::<usize>() < LEAST_NEIGHBORS {
                    return Ok(self
                        .index
                        .calibration
                        .as_ref()
                        .map_or(everything, |_| expected));
                }
                let searched = seen.unwrap_or(lists);
                match batch_depth(&ranks, [least, searched, lists], recall) {
                    Some(depth) => return Ok(depth),
                    None => {
                        seen = self.reference(Depth {
                            lists: searched,
                            ..expected
                        })
                    }
                }
            }
        })
    }

    fn sample(&self, queries: &Queries<'_>) -> Vec<usize> {
        let count = queries.rows.len();
        let size = match self.index.calibration {
            Some(_) => (count / 24)
                .clamp(160, 1024)
                .min((SAMPLE_VALUES / self.index.dim).max(256)),
            None => (count / 128).clamp(512, 1024),
        };
        // With few neighbours each, more queries are needed for the same error.
        let size = count.min(size * (8 / self.request.search.k).clamp(1, 4));
        let shuffle = Shuffle::new(0..count);
        (0..size).map(|step| shuffle.at(step)).collect()
    }

    /// The depth within which nearly all the neighbours should lie, unless all lists are to be searched.
    /// Under a strict filter, the nearest lists say little about the rest.
    fn reference(&self, expected: Depth) -> Option<usize> {
        let depth = REFERENCE_DEPTH * expected.lists.max(4);
        (self.share() >= MILD_SHARE && 3 * depth < self.index.layout.lists()).then_some(depth)
    }

    /// For each query, the ranks of the lists that hold its neighbours: within `depth` lists, or in all.
    pub fn true_ranks(&self, queries: &Queries<'_>, depth: Option<usize>) -> Result<Vec<Vec<u32>>> {
        let homes = self
            .index
            .clusters
            .as_ref()
            .map_or(&[][..], |clusters| &clusters.homes);
        let (mut loaded, k) = (self.load(queries)?, self.request.search.k);
        let found = loaded.search(depth)?;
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
fn side_by_side<A: Send, B>(first: impl Fn() -> A + Sync, second: impl FnOnce() -> B) -> (A, B) {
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
