//! Clusters around sampled rows. They give descent its first teams, and cut up data that is too large for it.

use rayon::prelude::*;

use super::shape::hash;
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::graph::scan::Subset;
use crate::index::{Algorithm, Index, Queries, Request};
use crate::neighbors::{Search, Shuffle, pieces};

/// The clusters that a row is scanned in.
const DEPTH: usize = 3;
/// The rows whose centres are found at a time, with their scratch.
const RUN_BYTES: usize = 256 << 20;

/// The rows' order as points, and then other orders of those points. Runs of each are scanned.
pub(super) struct Seeds {
    pub order: Vec<u32>,
    pub scans: Vec<Vec<u32>>,
}

impl Seeds {
    /// Points are ordered by their nearest centres, so neighbours lie close in memory. The other
    /// scans bring together the points on both sides of the border between two clusters.
    pub fn new(job: &Job, metric: Metric, rows: &Subset<'_>) -> Result<Self> {
        let centres = sample(rows, rows.len().isqrt().max(DEPTH), 0);
        let nearest = nearest(job, metric, &centres, rows, DEPTH)?;
        let nearest = nearest.as_chunks::<DEPTH>().0;
        let order = sorted_by(rows.len(), |row| nearest[row].map(|centre| centre as u16));
        let mut scans = vec![Vec::from_iter(0..rows.len() as u32)];
        scans.extend((1..DEPTH).map(|other| {
            sorted_by(rows.len(), |point| {
                let centres = nearest[order[point] as usize];
                let (home, other) = (centres[0], centres[other]);
                [
                    home.min(other),
                    home.max(other),
                    hash(point as u32, other ^ home),
                ]
                .map(|part| part as u16)
            })
        }));
        Ok(Self { order, scans })
    }
}

fn sorted_by(len: usize, key: impl Fn(usize) -> [u16; DEPTH] + Sync) -> Vec<u32> {
    let keyed = |index| {
        let key = (key(index).into_iter()).fold(0, |key, part| key << 16 | u64::from(part));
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
