//! Large batches, which are calibrated on a sample of their own queries.

use std::{panic, thread};

use rayon::prelude::*;

use super::Found;
use super::calibration::{Depth, batch_depth};
use super::plan::{Queries, Searching, by_clusters, by_exact};
use crate::Result;
use crate::neighbors::Shuffle;

/// A sample's true neighbours are first looked for this many times as deep as the search is expected to go.
const REFERENCE_DEPTH: usize = 5;
/// A sample with fewer neighbours, as under a small radius, is too rough to choose by.
const LEAST_NEIGHBORS: usize = 96;
/// A filter that passes this share of the rows, as deletes do, seldom changes the depth.
const MILD_SHARE: f64 = 0.75;

impl Searching<'_> {
    pub fn answer_large_batch(&self, queries: &Queries<'_>, expected: Depth) -> Result<Found> {
        let (count, lists) = (queries.rows.len(), self.index.layout.lists());
        // The sample is searched while the batch is sent and, on the guess that it is like the rows, scanned.
        let (depth, guessed) = side_by_side(
            || self.calibrate(queries, expected),
            || {
                let mut loaded = self.load(queries)?;
                let is_likely = self.trusts_stored() && expected.lists < lists;
                let found = is_likely.then(|| loaded.scan(expected.lists)).transpose()?;
                Result::<_>::Ok((loaded, found))
            },
        );
        let ((mut loaded, guess), depth) = (guessed?, depth?);
        let found = match guess.filter(|_| depth.lists == expected.lists) {
            Some(found) => found,
            None if !self.scans(count, depth.lists) => return loaded.exact().map(by_exact),
            None if depth.lists < lists => loaded.scan(depth.lists)?,
            None => loaded.exact()?,
        };
        drop(loaded);
        self.complete(queries, by_clusters(found, depth))
    }

    /// The depth that a sample of the queries needs.
    pub fn calibrate(&self, queries: &Queries<'_>, expected: Depth) -> Result<Depth> {
        let (count, lists, recall) = (
            queries.rows.len(),
            self.index.layout.lists(),
            self.request.recall,
        );
        let everything = Depth { lists, recall: 1.0 };
        if recall == 1.0 {
            return Ok(everything);
        }
        let is_stored = self.index.calibration.is_some();
        let usual = self.trusts_stored().then_some(expected.lists);
        let size = match is_stored {
            true => (count / 24).clamp(160, 1024),
            false => (count / 128).clamp(512, 1024),
        };
        // With few neighbours each, more queries are needed for the same error.
        let size = count.min(size * (8 / self.request.search.k).clamp(1, 4));
        let shuffle = Shuffle::new(0..count);
        let sample = Vec::from_iter((0..size).map(|step| shuffle.at(step)));
        queries.with_subset(&sample, |sample| {
            // Under a strict filter, the nearest lists say little about the rest.
            let mut seen = if self.share() < MILD_SHARE {
                lists
            } else {
                REFERENCE_DEPTH * expected.lists.max(4)
            };
            loop {
                seen = if 3 * seen < lists { seen } else { lists };
                let ranks = self.true_ranks(sample, (seen < lists).then_some(seen))?;
                if ranks.iter().map(Vec::len).sum::<usize>() < LEAST_NEIGHBORS {
                    return Ok(if is_stored { expected } else { everything });
                }
                match batch_depth(&ranks, usual, [seen, lists], recall) {
                    Some(depth) => return Ok(depth),
                    None => seen *= 4,
                }
            }
        })
    }

    /// For each query, the ranks of the lists that hold its neighbours: within `depth` lists, or in all.
    pub fn true_ranks(&self, queries: &Queries<'_>, depth: Option<usize>) -> Result<Vec<Vec<u32>>> {
        let homes = self
            .index
            .clusters
            .as_ref()
            .map_or(&[][..], |clusters| &clusters.homes);
        let (mut loaded, k) = (self.load(queries)?, self.request.search.k);
        let found = match depth {
            Some(depth) => loaded.scan(depth)?,
            None => loaded.exact()?,
        };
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
