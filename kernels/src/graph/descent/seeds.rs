//! Clusters around sampled rows. They give descent its first lists, and cut up data that is too large for it.

use std::iter;
use std::ops::Range;

use rayon::prelude::*;

use super::shape::hash;
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::graph::scan::Subset;
use crate::index::{Algorithm, Index, Queries, Request};
use crate::neighbors::{Search, pieces};
use crate::primitives::Shuffle;

/// The clusters that a point is a member of, and how many of those give the GPU its runs.
const DEPTH: usize = 6;
const RUN_DEPTH: usize = 3;
/// The rows whose centres are found at a time, with their scratch.
const RUN_BYTES: usize = 256 << 20;

pub(super) struct Seeds {
    /// The row of each point. Points are ordered by their nearest centres, so neighbours lie close in memory.
    pub order: Vec<u32>,
    centres: usize,
    /// Each point's nearest centres. The first is its home.
    nearest: Vec<[u32; DEPTH]>,
}

impl Seeds {
    pub fn new(job: &Job, metric: Metric, rows: &Subset<'_>) -> Result<Self> {
        let centres = sample(rows, rows.len().isqrt(), 0);
        let nearest = nearest(job, metric, &centres, rows, DEPTH)?;
        let nearest = nearest.as_chunks::<DEPTH>().0;
        let order = sorted_by(rows.len(), |row| {
            std::array::from_fn(|depth| nearest[row][depth])
        });
        Ok(Self {
            nearest: order.par_iter().map(|&row| nearest[row as usize]).collect(),
            centres: centres.len(),
            order,
        })
    }

    /// Orders of all the points, whose runs are to be scanned. The first keeps a cluster together, and the
    /// others the points on both sides of the border between two.
    pub fn runs(&self) -> impl Iterator<Item = Vec<u32>> {
        let across = |depth: usize| {
            sorted_by(self.order.len(), |point| {
                let (home, other) = (self.nearest[point][0], self.nearest[point][depth]);
                [
                    home.min(other),
                    home.max(other),
                    hash(point as u32, other ^ home),
                ]
            })
        };
        iter::once(Vec::from_iter(0..self.order.len() as u32)).chain((1..RUN_DEPTH).map(across))
    }

    /// For each centre, the points whose home it is, and those that have it among their `depth` nearest.
    pub fn clusters(&self, depth: usize) -> Vec<(Range<u32>, Vec<u32>)> {
        let mut clusters = vec![(0..0, Vec::new()); self.centres];
        for (point, nearest) in (0..).zip(&self.nearest) {
            let homes = &mut clusters[nearest[0] as usize].0;
            *homes = point - homes.len() as u32..point + 1;
            (nearest.iter().take(depth))
                .for_each(|&centre| clusters[centre as usize].1.push(point));
        }
        clusters
    }
}

/// The indices in the order of the low 16 bits of their keys' parts.
fn sorted_by(len: usize, key: impl Fn(usize) -> [u32; 3] + Sync) -> Vec<u32> {
    let keyed = |index| {
        let key = (key(index).into_iter()).fold(0, |key, part| key << 16 | u64::from(part as u16));
        (key, index as u32)
    };
    let mut keyed: Vec<_> = (0..len).into_par_iter().map(keyed).collect();
    keyed.par_sort_unstable();
    keyed.into_par_iter().map(|(_, index)| index).collect()
}

/// At most `count` of the rows, spread over them however they are sorted. Samples that start `count`
/// or more steps apart share no row until the rows run out.
pub(super) fn sample<'a>(rows: &Subset<'a>, count: usize, first: usize) -> Subset<'a> {
    let spread = Shuffle::new(0..rows.len());
    rows.pick((first..first + count.min(rows.len())).map(|step| spread.at(step)))
}

/// The `depth` nearest centres of each row, nearest first, end to end. All are valid vectors.
pub(super) fn nearest(
    job: &Job,
    metric: Metric,
    centres: &Subset<'_>,
    rows: &Subset<'_>,
    depth: usize,
) -> Result<Vec<u32>> {
    let (centres, rows) = (centres.rows(), rows.rows());
    let request = Request {
        search: Search::nearest(metric, depth),
        recall: 1.0,
        algorithm: Algorithm::Exact,
    };
    let mut nearest = Vec::with_capacity(rows.len() * depth);
    let Some(index) = Index::build(job, &centres, metric, request.algorithm)? else {
        return Ok(nearest);
    };
    let room = (job.budget().limit()).map_or(RUN_BYTES, |limit| RUN_BYTES.min(limit / 8));
    for run in pieces(
        0..rows.len(),
        (room / (centres.row(0).bytes().len() + 512)).max(1),
    ) {
        let queries = Queries {
            rows: rows.slice(run),
            selves: None,
        };
        nearest.extend(index.search(job, &centres, &queries, &request, None)?.rows);
    }
    Ok(nearest)
}
