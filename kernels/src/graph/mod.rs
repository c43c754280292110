//! Graphs that join each row to its nearest other rows, and the components of such a graph.
//!
//! Short rows are searched in a k-d tree, and others by an exact scan. If some recall may be given up, a
//! row is compared only with its nearest clusters, or with its neighbours' neighbours. Lists are handed over
//! as they are found, so the result is never held whole.

mod clusters;
mod components;
mod descent;
mod lists;
mod scan;
mod tree;

use std::ops::Range;

pub use components::components;
pub use lists::{List, Lists};

use crate::device::{Gpu, Job, Placement, Program};
use crate::neighbors::{Group, Precision, Rows, Search};
use crate::{Error, Result};
use clusters::Clusters;
use descent::Descent;
use scan::{Subset, View, scan};
use tree::Forest;

/// The graph to build.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Graph {
    pub search: Search,
    /// Whether each row is its own first neighbour, which counts in k.
    pub include_self: bool,
    /// The share of true neighbours wanted.
    pub recall: f64,
    pub algorithm: Algorithm,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Algorithm {
    /// The fastest that meets the recall.
    #[default]
    Auto,
    Exact,
    /// The cluster scan, whatever it costs.
    Ivf,
    /// NN-Descent, whatever it costs.
    NnDescent,
}

impl Algorithm {
    pub const ALL: [Self; 4] = [Self::Auto, Self::Exact, Self::Ivf, Self::NnDescent];

    /// The algorithm's name in SQL.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Exact => "exact",
            Self::Ivf => "ivf",
            Self::NnDescent => "nn_descent",
        }
    }
}

/// One of `count` workers' part of some work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// This share's run of `rows`.
    pub fn of(self, rows: &Range<usize>) -> Range<usize> {
        let end = |shares| rows.start + rows.len() * shares / self.count;
        end(self.index)..end(self.index + 1)
    }
}

/// How a graph was built. Each valid row is counted once, under the way its list was found.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Report {
    pub by_tree: usize,
    pub by_scan: usize,
    pub by_clusters: usize,
    pub by_descent: usize,
    /// Copies that [`components`] joined without a search.
    pub by_hash: usize,
    /// The sum, over the rows, of the estimated share of true neighbours that their lists lack.
    pub missed: f64,
    /// The sum, over the rows listed by descent, of the estimated share that their seeds held.
    pub seeded: f64,
    /// The rounds of descent, and the rows for which it compared halves.
    pub rounds: usize,
    pub in_half_precision: usize,
}

impl Report {
    /// Each count of rows, with its name in `EXPLAIN ANALYZE`.
    pub fn ways(&self) -> [(&'static str, usize); 5] {
        [
            ("rows_by_tree", self.by_tree),
            ("rows_by_scan", self.by_scan),
            ("rows_by_clusters", self.by_clusters),
            ("rows_by_descent", self.by_descent),
            ("rows_by_hash", self.by_hash),
        ]
    }

    pub fn valid_rows(&self) -> usize {
        self.ways().iter().map(|way| way.1).sum()
    }

    pub fn estimated_recall(&self) -> f64 {
        1.0 - self.missed / self.valid_rows().max(1) as f64
    }
}

/// Takes each run of lists. An error stops the work.
type Sink<'a> = &'a mut dyn FnMut(Lists) -> Result<()>;

impl Graph {
    /// The exact graph, with no row its own neighbour.
    pub fn exact(search: Search) -> Self {
        Self {
            search,
            include_self: false,
            recall: 1.0,
            algorithm: Algorithm::Auto,
        }
    }

    /// Gives `sink` one list for each valid row, and adds to `report`. A row's neighbours come from its
    /// own part. The parts are in order and cover the rows.
    pub fn build(
        &self,
        job: &Job,
        rows: &Rows<'_>,
        parts: &[Range<usize>],
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<()> {
        self.build_share(Share::WHOLE, job, rows, parts, report, sink)
    }

    /// Whether the graph can be built in shares. Descent needs every list to improve any.
    pub fn divides(&self) -> bool {
        self.algorithm != Algorithm::NnDescent
    }

    /// As [`Self::build`], but lists only a share of each part's rows.
    pub fn build_share(
        &self,
        share: Share,
        job: &Job,
        rows: &Rows<'_>,
        parts: &[Range<usize>],
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<()> {
        if share != Share::WHOLE && !self.divides() {
            return Err(Error::Invalid(
                "NN-Descent cannot be divided among workers".into(),
            ));
        }
        self.search.check(rows.len())?;
        let metric = self.search.metric.simplest();
        let others = self.search.k - usize::from(self.include_self);
        let search = Search {
            metric,
            k: others.clamp(1, rows.len().max(1)),
            ..self.search
        };
        let Some(dim) = rows.valid_length(metric)? else {
            return Ok(());
        };
        let mut send = |mut lists: Lists| {
            if self.include_self {
                lists.add_selves(metric, rows, others)?;
            }
            sink(lists)
        };
        let is_free = matches!(self.algorithm, Algorithm::Auto | Algorithm::Exact)
            && search.precision == Precision::Auto;
        if is_free && let Some(forest) = Forest::plant(job, metric, rows, dim, parts)? {
            // The tree has an order of its own, so all of it is searched.
            return forest.search(job, &search, &mut |mut lists| {
                if share != Share::WHOLE {
                    let part = |row| &parts[parts.partition_point(|part| part.end <= row)];
                    lists.retain(|row| share.of(part(row)).contains(&row));
                }
                report.by_tree += lists.len();
                send(lists)
            });
        }

        let mut groups = Vec::new();
        for part in parts {
            let own = share.of(part);
            if own.is_empty() {
                continue;
            }
            let ways = self.ways(job, &search, part.len(), dim);
            if !ways.is_empty() {
                let valid = rows.slice(part.clone()).validate(metric, Some(dim))?;
                let kept = part.clone().zip(valid).filter(|(_, valid)| *valid);
                let subset = Subset::new(rows, kept.map(|(row, _)| row as u32).collect());
                let place = |row| {
                    subset
                        .numbers
                        .partition_point(|&number| (number as usize) < row)
                };
                let sources = (&subset, place(own.start)..place(own.end));
                if self.try_ways(job, &search, &ways, sources, report, &mut send)? {
                    continue;
                }
            }
            groups.push(Group {
                queries: own,
                rows: part.clone(),
            });
        }
        let all = View::all(rows);
        scan(job, &search, &all, &all, &groups, &mut |lists| {
            report.by_scan += lists.len();
            send(lists)
        })
    }

    /// What to try on a part of this many rows before the exact scan, most promising first.
    fn ways<'a>(&self, job: &'a Job, search: &'a Search, rows: usize, dim: usize) -> Vec<Way<'a>> {
        let descent = Descent {
            job,
            search,
            dim,
            recall: self.recall,
            allowance: f64::INFINITY,
        };
        let is_named = self.algorithm == Algorithm::Ivf && self.recall == 1.0;
        let halves = (is_named || clusters::halving_pays(job, rows, dim))
            && clusters::can_halve(job, search);
        let mut ways = Vec::new();
        match self.algorithm {
            Algorithm::NnDescent => ways.push(Way::Descent(descent)),
            Algorithm::Ivf if self.recall < 1.0 || !halves => ways.push(Way::Clusters),
            Algorithm::Auto if self.recall < 1.0 => {
                ways.extend(clusters::may_pay(job, search, rows, dim).then_some(Way::Clusters));
                if let Some(descent) = descent.if_it_pays(rows) {
                    let place = if descent.beats_clusters(rows) {
                        0
                    } else {
                        ways.len()
                    };
                    ways.insert(place, Way::Descent(descent));
                }
            }
            _ => {}
        }
        ways.extend(halves.then_some(Way::Halved));
        ways
    }

    /// Lists the `sources` among valid rows by the first of `ways` that takes them on, if any does.
    fn try_ways(
        &self,
        job: &Job,
        search: &Search,
        ways: &[Way<'_>],
        (rows, sources): (&Subset<'_>, Range<usize>),
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<bool> {
        for way in ways {
            let left = match way {
                // These list every row or none.
                Way::Descent(_) | Way::Halved if sources.len() < rows.len() => None,
                Way::Descent(descent) => {
                    let is_done =
                        descent.suits(rows.len()) && descent.search(rows, report, sink)?;
                    is_done.then(|| rows.pick(0..0))
                }
                Way::Clusters => Clusters::fit(job, self, search, rows)?
                    .map(|clusters| clusters.search(job, sources.clone(), report, sink))
                    .transpose()?,
                Way::Halved => Clusters::fit(job, &Self::exact(*search), search, rows)?
                    .map(|clusters| clusters.search_exactly(job, report, sink))
                    .transpose()?,
            };
            if let Some(left) = left {
                report.by_scan += left.len();
                return left.scan(job, search, rows, sink).map(|()| true);
            }
        }
        Ok(false)
    }
}

/// A way to list a part's rows that may be quicker than the exact scan.
enum Way<'a> {
    Descent(Descent<'a>),
    Clusters,
    /// Exact, with each pair multiplied once.
    Halved,
}

fn has_gpu(job: &Job) -> bool {
    job.placement() != Placement::Cpu && Gpu::get().is_ok()
}

pub(crate) fn programs() -> Vec<Program> {
    [tree::programs(), descent::programs()].concat()
}
