//! The cluster scan: approximate lists, with a recall that is measured before they are made.
//!
//! Each row has a *home*, its nearest centre, and is a *member* of its few nearest centres. A row is
//! searched for once, exactly, among the members of its home. So it finds a true neighbour just if its
//! home is among that neighbour's nearest centres, and a sample of true neighbours tells how many of
//! those the recall needs.

use super::kmeans::{Centres, even_sample};
use super::scan::Subset;
use super::workers::in_order;
use super::{Algorithm, Graph, Sink};
use crate::Result;
use crate::device::{Gpu, Job, Placement};
use crate::neighbors::Search;

/// With fewer rows, choosing clusters costs about what they would save.
const LEAST_ROWS: usize = 50_000;
/// The rows whose true neighbours are found, and how many of each one's are looked at. The estimate's
/// standard error is then about 0.003 at a recall of 0.95.
const SAMPLE_ROWS: usize = 2048;
const SAMPLE_NEIGHBORS: usize = 8;
/// An estimate from fewer pairs, as under a small radius, is too rough to choose by.
const LEAST_PAIRS: usize = SAMPLE_ROWS;
/// Clusters are left to the exact search if they would compare more than this share of the pairs.
const MOST_WORK: f64 = 0.3;

/// Whether clusters may be faster than the exact search. On the GPU that is so quick that the rows
/// must be many: the limits are the pairs of values that it compares in the time that clusters take to choose.
pub(super) fn may_pay(job: &Job, search: &Search, rows: usize, dim: usize) -> bool {
    let least_values = if search.is_product() { 3e13 } else { 2e12 };
    let has_gpu = || job.placement() != Placement::Cpu && Gpu::get().is_ok();
    rows >= LEAST_ROWS && ((rows as f64).powi(2) * dim.max(64) as f64 >= least_values || !has_gpu())
}

pub(super) struct Clusters<'a> {
    rows: &'a Subset<'a>,
    /// For each centre, as indices of `rows`, in order.
    homes: Vec<Vec<u32>>,
    members: Vec<Vec<u32>>,
    pub recall: f64,
    /// The share of all pairs that is compared.
    pub work: f64,
}

impl<'a> Clusters<'a> {
    /// Clusters of valid rows that meet the graph's recall, unless the exact search is to be preferred.
    pub fn fit(
        job: &Job,
        graph: &Graph,
        search: &Search,
        rows: &'a Subset<'a>,
    ) -> Result<Option<Self>> {
        let count = rows.len().isqrt().div_ceil(8);
        if count < 2 {
            return Ok(None);
        }
        let centres = Centres::fit(job, search.metric, rows, count)?;
        let (mut depth, mut recall) = (count, 1.0);
        if graph.recall < 1.0 {
            let found = found_by_depth(job, search, rows, &centres, count)?;
            if let Some(pairs) = found.last() {
                depth = 1 + found.partition_point(|&share| share < graph.recall * pairs);
                recall = found[depth - 1] / pairs;
            }
        }
        let is_optional = graph.algorithm == Algorithm::Auto;
        if is_optional && depth as f64 > MOST_WORK * count as f64 {
            return Ok(None);
        }

        let (mut homes, mut members) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        for (row, nearest) in (0..).zip(centres.nearest(job, &rows.rows(), depth)?.chunks(depth)) {
            homes[nearest[0] as usize].push(row);
            (nearest.iter()).for_each(|&centre| members[centre as usize].push(row));
        }
        let pairs =
            |(homes, members): (&Vec<u32>, &Vec<u32>)| homes.len() as f64 * members.len() as f64;
        let work = homes.iter().zip(&members).map(pairs).sum::<f64>() / (rows.len() as f64).powi(2);
        Ok((!is_optional || work <= MOST_WORK).then_some(Self {
            rows,
            homes,
            members,
            recall,
            work,
        }))
    }

    /// Gives `sink` the lists cluster by cluster.
    pub fn search(&self, job: &Job, search: &Search, sink: Sink<'_>) -> Result<()> {
        let work = |centre, sink: Sink<'_>| self.search_one(job, search, centre, sink);
        in_order(job, (self.homes.len(), self.rows.len()), work, sink)
    }

    fn search_one(&self, job: &Job, search: &Search, centre: usize, sink: Sink<'_>) -> Result<()> {
        let pick = |indices: &[u32]| self.rows.pick(indices.iter().map(|&index| index as usize));
        let (homes, members) = (pick(&self.homes[centre]), &self.members[centre]);
        match homes.len() {
            0 => Ok(()),
            // Too few members would leave the lists short.
            _ if members.len() <= search.k && search.radius == f64::INFINITY => {
                homes.scan(job, search, self.rows, sink)
            }
            _ => homes.scan(job, search, &pick(members), sink),
        }
    }
}

/// How many of a sample's true neighbours are found if each row is a member of 1, 2, ... `count`
/// centres. It is empty if the sample has too few neighbours to tell.
fn found_by_depth(
    job: &Job,
    search: &Search,
    rows: &Subset<'_>,
    centres: &Centres,
    count: usize,
) -> Result<Vec<f64>> {
    let sample = even_sample(rows, SAMPLE_ROWS);
    let index_of = |row: usize| {
        rows.numbers
            .partition_point(|&number| (number as usize) < row)
    };
    // For each pair that is looked at: its source, its neighbour, and how many pairs it stands for.
    let mut pairs = Vec::new();
    sample.scan(job, search, rows, &mut |lists| {
        for list in lists.iter().filter(|list| !list.others.is_empty()) {
            let step = list.others.len().div_ceil(SAMPLE_NEIGHBORS);
            // Each list starts elsewhere, so that every rank is seen equally often.
            let offset = (pairs.len() / SAMPLE_NEIGHBORS + list.source) % step;
            let seen = list.others.iter().skip(offset).step_by(step);
            pairs.extend(
                seen.map(|found| (index_of(list.source), index_of(found.row), step as f64)),
            );
        }
        Ok(())
    })?;
    if pairs.is_empty() || pairs.len() < LEAST_PAIRS.min(sample.len()) {
        return Ok(Vec::new());
    }
    let homes = centres.nearest(job, &rows.pick(pairs.iter().map(|pair| pair.0)).rows(), 1)?;
    let nearest = centres.nearest(
        job,
        &rows.pick(pairs.iter().map(|pair| pair.1)).rows(),
        count,
    )?;
    let mut found = vec![0.0; count];
    for ((home, nearest), (_, _, weight)) in homes.iter().zip(nearest.chunks(count)).zip(pairs) {
        found[nearest
            .iter()
            .position(|centre| centre == home)
            .unwrap_or(count - 1)] += weight;
    }
    for depth in 1..count {
        found[depth] += found[depth - 1];
    }
    Ok(found)
}
