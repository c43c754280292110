//! Approximate lists: the rows are indexed, and then searched for among themselves by the cluster scan,
//! a run at a time. Each run is calibrated on a sample of its own rows.

use std::ops::Range;

use rayon::prelude::*;

use super::lists::{Lists, Matches, Rooms};
use super::scan::Subset;
use super::{Algorithm, Graph, Report, Sink, has_gpu};
use crate::Result;
use crate::device::{Budget, Gpu, Job};
use crate::index::{self, Found, Index, Queries, Request, building_pays};
use crate::neighbors::{Match, Precision, Search, pieces};

/// The rows of a run, and their matches, at most.
const RUN_ROWS: usize = 1 << 16;
const RUN_MATCHES: usize = 1 << 22;
/// Under a radius, a run is sized for this many matches a row.
const USUAL_MATCHES: usize = 256;
/// A row that may have more than this is left to the exact scan, which holds only so many matches at a time.
const MOST_MATCHES: usize = 2048;
/// Clusters are left to the exact search if they would take more than this share of its time.
const MOST_WORK: f64 = 0.8;
/// An inbox takes 32 bytes for each neighbour.
const MOST_HALVED_K: usize = 128;

/// Whether clusters may be faster than the exact search.
pub(super) fn may_pay(job: &Job, search: &Search, rows: usize, dim: usize) -> bool {
    let request = Request {
        search: *search,
        recall: 0.95,
        algorithm: index::Algorithm::Auto,
    };
    building_pays(job, &request, rows, dim, rows)
}

/// Whether [`Clusters::search_exactly`] can serve the search.
pub(super) fn can_halve(job: &Job, search: &Search) -> bool {
    search.metric.embedding().is_some()
        && search.precision != Precision::Single
        && search.k <= MOST_HALVED_K
        && has_gpu(job)
}

/// Whether half the exact scan's products take longer than clustering and finding reaches, as they do
/// from about 650,000 rows of 128 values or 300,000 of 768, and the rows fit the device.
pub(super) fn halving_pays(job: &Job, rows: usize, dim: usize) -> bool {
    let fits = |budget: &Budget| rows * (12 * dim + 2048) < budget.available();
    rows * (dim + 64) >= 100_000_000 + 200_000 * dim
        && has_gpu(job)
        && fits(job.budget())
        && Gpu::get().is_ok_and(|gpu| fits(gpu.budget()))
}

pub(super) struct Clusters<'a> {
    rows: &'a Subset<'a>,
    index: Index,
    rooms: Rooms,
    /// For a row and its k neighbours.
    request: Request,
    /// The time that the lists will take, as a share of the exact search's.
    work: f64,
}

impl<'a> Clusters<'a> {
    /// Clusters of valid rows, unless the exact search is to be preferred.
    pub fn fit(
        job: &Job,
        graph: &Graph,
        search: &Search,
        rows: &'a Subset<'a>,
    ) -> Result<Option<Self>> {
        let is_optional = graph.algorithm == Algorithm::Auto && graph.recall < 1.0;
        let algorithm = if is_optional {
            index::Algorithm::Auto
        } else {
            index::Algorithm::Ivf
        };
        let request = Request {
            search: *search,
            recall: graph.recall,
            algorithm,
        }
        .with_k(search.k + 1);
        let Some(index) = Index::of_valid_rows(job, &rows.rows(), search.metric, algorithm)?
            .filter(Index::has_clusters)
        else {
            return Ok(None);
        };
        let mut clusters = Self {
            rows,
            index,
            request,
            rooms: Rooms::default(),
            work: 0.0,
        };
        if is_optional {
            let selves = Vec::from_iter(0..rows.len() as u32);
            let queries = Queries {
                rows: rows.rows(),
                selves: Some(&selves),
            };
            clusters.work = clusters.index.relative_work(
                job,
                &rows.rows(),
                &queries,
                &request.with_k(clusters.width()),
            )?;
        }
        Ok((clusters.work <= MOST_WORK).then_some(clusters))
    }

    /// Gives `sink` the lists of `sources`, which are indices of the rows. Returns those that it leaves to the exact scan.
    pub fn search(
        &self,
        job: &Job,
        sources: Range<usize>,
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<Subset<'a>> {
        let Search { k, radius, .. } = self.request.search;
        let is_capped = radius.is_finite() && k > MOST_MATCHES;
        let request = self
            .request
            .with_k(if is_capped { MOST_MATCHES } else { k });
        let mut left = Vec::new();
        let most = (RUN_MATCHES / self.width()).clamp(1, RUN_ROWS);
        let len = sources.len().div_ceil(sources.len().div_ceil(most).max(1));
        let (rows, mut waiting) = (self.rows.rows(), None::<(Found, Range<usize>)>);
        let search = |run: Range<usize>| {
            let selves = Vec::from_iter(run.start as u32..run.end as u32);
            let queries = Queries {
                rows: rows.slice(run.clone()),
                selves: Some(&selves),
            };
            (self.index.search(job, &rows, &queries, &request, None)).map(|found| (found, run))
        };
        // A run's lists are written while the next is searched.
        for run in pieces(sources, len.max(1)).map(Some).chain([None]) {
            let (done, mut lists) = (waiting.take(), None);
            waiting = rayon::in_place_scope(|scope| {
                scope.spawn(|_| {
                    lists = done.map(|(found, run)| {
                        let is_whole = |&(query, _): &(u32, u32)| {
                            !is_capped
                                || found.span(query as usize).len()
                                    < found.report.full_at(MOST_MATCHES)
                        };
                        let (whole, cut): (Vec<_>, Vec<_>) = (0..)
                            .zip(run.start as u32..run.end as u32)
                            .partition(is_whole);
                        left.extend(cut.iter().map(|&(_, row)| row as usize));
                        (self.lists(&found, &whole), found.report.missed)
                    })
                });
                run.map(search).transpose()
            })?;
            if let Some((lists, missed)) = lists {
                report.by_clusters += lists.len();
                report.missed += lists.len() as f64 * missed;
                sink(lists)?;
            }
        }
        Ok(self.rows.pick(left.into_iter()))
    }

    /// Gives `sink` every row's exact list, from half the products of the exact scan. Returns the rows
    /// that it leaves to that scan.
    pub fn search_exactly(
        &self,
        job: &Job,
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<Subset<'a>> {
        let (rows, search) = (self.rows.rows(), self.request.search);
        let mut send = |found: &Found, settled: &[(u32, u32)]| {
            report.by_scan += settled.len();
            sink(self.lists(found, settled))
        };
        let mut left = self.index.search_mutually(job, &rows, search, &mut send)?;
        // A few are soonest found while the index is still on the device.
        if (1..=RUN_ROWS.min(rows.len() / 16)).contains(&left.len()) {
            let order = rows.origins(left.iter().map(|&row| row as usize));
            let queries = Queries {
                rows: rows.clone().ordered(&order),
                selves: Some(&left),
            };
            let request = Request {
                algorithm: index::Algorithm::Exact,
                ..self.request
            };
            let found = self.index.search(job, &rows, &queries, &request, None)?;
            send(&found, &Vec::from_iter((0..).zip(left.drain(..))))?;
        }
        Ok(self.rows.pick(left.into_iter().map(|row| row as usize)))
    }

    fn width(&self) -> usize {
        let Search { k, radius, .. } = self.request.search;
        if radius.is_finite() {
            k.min(USUAL_MATCHES)
        } else {
            k
        }
    }

    /// The lists of some queries of an answer, each given with its row.
    fn lists(&self, found: &Found, run: &[(u32, u32)]) -> Lists {
        let (k, numbers) = (self.request.search.k - 1, &self.rows.numbers);
        // Among copies, or under `dot`, a row need not be one of its own k + 1 nearest.
        let others = |index: usize| {
            let (query, source) = (run[index].0 as usize, run[index].1 as usize);
            let others = found
                .matches(query)
                .filter(move |found| found.row != source);
            others.take(k).map(|found| Match {
                row: numbers[found.row] as usize,
                ..found
            })
        };
        let matches = if found.rows.len() < run.len() * k {
            Matches::Ragged(
                (0..run.len())
                    .into_par_iter()
                    .map(|query| others(query).collect())
                    .collect(),
            )
        } else {
            let mut matches = self.rooms.take(run.len() * k);
            let write = |(query, list): (usize, &mut [Match])| {
                list.iter_mut()
                    .zip(others(query))
                    .map(|(to, found)| *to = found)
                    .count() as u32
            };
            let counts = matches
                .par_chunks_mut(k)
                .enumerate()
                .with_min_len(256)
                .map(write)
                .collect();
            Matches::Padded {
                width: k,
                counts,
                matches,
            }
        };
        let sources = run.iter().map(|&(_, row)| numbers[row as usize]);
        Lists::new(sources.collect(), matches)
    }
}
