//! Approximate lists: the rows are indexed, and then searched for among themselves by the cluster scan,
//! a run at a time. Each run is calibrated on a sample of its own rows.

use std::ops::Range;

use rayon::prelude::*;

use super::lists::{Lists, Matches, Rooms};
use super::scan::Subset;
use super::{Algorithm, Graph, Report, Sink};
use crate::Result;
use crate::device::Job;
use crate::index::{self, Found, Index, Queries, Request, building_pays};
use crate::neighbors::{Match, Search, pieces};

/// The rows of a run, and their matches, at most.
const RUN_ROWS: usize = 1 << 16;
const RUN_MATCHES: usize = 1 << 22;
/// Under a radius, a run is sized for this many matches a row.
const USUAL_MATCHES: usize = 256;
/// Clusters are left to the exact search if they would take more than this share of its time.
const MOST_WORK: f64 = 0.8;

/// Whether clusters may be faster than the exact search.
pub(super) fn may_pay(job: &Job, search: &Search, rows: usize, dim: usize) -> bool {
    let request = Request {
        search: *search,
        recall: 0.95,
        algorithm: index::Algorithm::Auto,
    };
    building_pays(job, &request, rows, dim, rows)
}

pub(super) struct Clusters<'a> {
    rows: &'a Subset<'a>,
    index: Index,
    rooms: Rooms,
    /// For a row and its k neighbours.
    request: Request,
    /// The time that the lists will take, as a share of the exact search's.
    pub work: f64,
}

impl<'a> Clusters<'a> {
    /// Clusters of valid rows, unless the exact search is to be preferred.
    pub fn fit(
        job: &Job,
        graph: &Graph,
        search: &Search,
        rows: &'a Subset<'a>,
    ) -> Result<Option<Self>> {
        let is_optional = graph.algorithm == Algorithm::Auto;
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

    /// Gives `sink` the lists of `sources`, which are indices of the rows.
    pub fn search(
        &self,
        job: &Job,
        sources: Range<usize>,
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<()> {
        let most = (RUN_MATCHES / self.width()).clamp(1, RUN_ROWS);
        let len = sources.len().div_ceil(sources.len().div_ceil(most).max(1));
        let (rows, mut waiting) = (self.rows.rows(), None::<(Found, _)>);
        let search = |run: Range<usize>| {
            let selves = Vec::from_iter(run.start as u32..run.end as u32);
            let queries = Queries {
                rows: rows.slice(run.clone()),
                selves: Some(&selves),
            };
            (self.index.search(job, &rows, &queries, &self.request, None)).map(|found| (found, run))
        };
        // A run's lists are written while the next is searched.
        for run in pieces(sources, len.max(1)).map(Some).chain([None]) {
            let (done, mut lists) = (waiting.take(), None);
            waiting = rayon::in_place_scope(|scope| {
                scope.spawn(|_| {
                    lists = done.map(|(found, run)| (self.lists(&found, run), found.report.missed))
                });
                run.map(search).transpose()
            })?;
            if let Some((lists, missed)) = lists {
                report.by_clusters += lists.len();
                report.missed += lists.len() as f64 * missed;
                sink(lists)?;
            }
        }
        Ok(())
    }

    fn width(&self) -> usize {
        let Search { k, radius, .. } = self.request.search;
        if radius.is_finite() {
            k.min(USUAL_MATCHES)
        } else {
            k
        }
    }

    fn lists(&self, found: &Found, run: Range<usize>) -> Lists {
        let (k, numbers) = (self.request.search.k - 1, &self.rows.numbers);
        // Among copies, or under `dot`, a row need not be one of its own k + 1 nearest.
        let others = |query: usize| {
            let source = run.start + query;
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
        Lists::new(numbers[run].to_vec(), matches)
    }
}
