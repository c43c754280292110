//! A batch's matches on their way back from the device.

use std::ops::Range;

use rayon::prelude::*;

use super::programs::{INVALID, OVERFLOWED};
use crate::Result;
use crate::device::Buffer;
use crate::index::{Found, Report};

/// An answer up to this size comes back in one copy.
const WHOLE_BYTES: usize = 2 << 20;

/// Room for k matches for each query. If all fill theirs, these arrays are the result as they stand.
pub(super) struct Answers {
    k: usize,
    distances: Vec<f64>,
    rows: Vec<u32>,
    counts: Vec<u32>,
}

impl Answers {
    pub fn new(queries: usize, k: usize) -> Self {
        Self {
            k,
            distances: Vec::with_capacity(queries * k),
            rows: Vec::with_capacity(queries * k),
            counts: Vec::with_capacity(queries),
        }
    }

    /// The size of some queries' answer on the device: their distances, rows and counts, end to end.
    pub fn words(&self, queries: usize) -> usize {
        queries * (3 * self.k + 1)
    }

    /// Adds the next queries.
    pub fn fetch(&mut self, queries: Range<usize>, answer: &Buffer<u32>) -> Result<()> {
        grow(&mut self.distances, queries.len() * self.k);
        grow(&mut self.rows, queries.len() * self.k);
        grow(&mut self.counts, queries.len());
        let (stream, matches, mut start) = (
            answer.stream(),
            queries.start * self.k..queries.end * self.k,
            0,
        );
        let distances = bytemuck::cast_slice_mut(&mut self.distances[matches.clone()]);
        let mut parts = [
            distances,
            &mut self.rows[matches],
            &mut self.counts[queries],
        ]
        .into_iter()
        .map(|part| {
            start += part.len();
            (start - part.len(), part)
        });
        if answer.bytes() > WHOLE_BYTES {
            return parts.try_for_each(|(start, part)| stream.download_into(answer, start, part));
        }
        stream.download_with(answer, 0..answer.len(), |words| {
            parts.for_each(|(start, part)| part.copy_from_slice(&words[start..][..part.len()]));
        })
    }

    /// The queries that had more candidates than room.
    pub fn overflowed(&self) -> Vec<usize> {
        (0..self.counts.len())
            .filter(|&query| self.counts[query] == OVERFLOWED)
            .collect()
    }

    /// Gives `queries` their answers in `others`.
    pub fn replace(&mut self, queries: &[usize], others: &Self) {
        let k = self.k;
        for (index, &query) in queries.iter().enumerate() {
            self.distances[query * k..][..k].copy_from_slice(&others.distances[index * k..][..k]);
            self.rows[query * k..][..k].copy_from_slice(&others.rows[index * k..][..k]);
            self.counts[query] = others.counts[index];
        }
    }

    pub fn into_found(self) -> Found {
        let Self {
            k,
            mut distances,
            mut rows,
            counts,
        } = self;
        let (mut starts, mut end) = (Vec::with_capacity(counts.len() + 1), 0);
        for (query, &count) in counts.iter().enumerate() {
            let own = query * k
                ..query * k
                    + if count < OVERFLOWED {
                        count as usize
                    } else {
                        0
                    };
            starts.push(end);
            if end < own.start {
                rows.copy_within(own.clone(), end);
                distances.copy_within(own.clone(), end);
            }
            end += own.len();
        }
        starts.push(end);
        rows.truncate(end);
        distances.truncate(end);
        let valid_queries = counts.iter().map(|&count| count != INVALID).collect();
        Found {
            starts,
            rows,
            distances,
            valid_queries,
            report: Report::default(),
        }
    }
}

/// Clearing fresh memory takes longer than the search. Here it is shared out, and overlaps the kernels.
fn grow<T: Copy + Default + Send>(values: &mut Vec<T>, more: usize) {
    let zeros = rayon::iter::repeat_n(T::default(), more);
    values.par_extend(zeros.with_min_len(WHOLE_BYTES / 4 / size_of::<T>()));
}
