//! Graphs that join each row to its nearest other rows, and the components of such a graph.
//!
//! Short rows are searched in a k-d tree, and others by the scan of [`crate::neighbors`]: over all the
//! rows, or over those near each row's cluster if some recall may be given up. Lists are handed over
//! as they are found, so a graph is never held whole.

mod clusters;
mod components;
mod descent;
mod lists;
mod scan;
mod tree;

use std::ops::Range;
use std::time::Duration;

pub use components::components;
pub use lists::{List, Lists};

use crate::Result;
use crate::device::{Job, Program};
use crate::distance::Metric;
use crate::neighbors::{Group, Mirror, Precision, Rows, Search};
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
            report.by_tree += forest.len();
            return forest.search(job, &search, &mut send);
        }

        let mirror = self.mirror(job, rows, dim, parts)?;
        let (rows, mut groups) = (&rows.mirrored(mirror.as_ref()), Vec::new());
        for part in parts {
            if self.may_cluster(job, part.len(), dim) {
                let valid = rows.slice(part.clone()).validate(metric, Some(dim))?;
                let kept = part.clone().zip(valid).filter(|(_, valid)| *valid);
                let subset = Subset::new(rows, kept.map(|(row, _)| row as u32).collect());
                if self.approximate(job, &search, dim, &subset, report, &mut send)? {
                    continue;
                }
            }
            groups.push(Group {
                queries: part.clone(),
                rows: part.clone(),
            });
        }
        let all = View::all(rows);
        scan(job, &search, &all, &all, &groups, &mut |lists| {
            report.by_scan += lists.len();
            send(lists)
        })
    }

    /// Lists valid rows by descent or by clusters, unless the exact scan is to be preferred.
    fn approximate(
        &self,
        job: &Job,
        search: &Search,
        dim: usize,
        rows: &Subset<'_>,
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<bool> {
        let mut descent = Descent {
            job,
            search,
            dim,
            recall: self.recall,
            allowance: f64::INFINITY,
        };
        // No sample can show that a list is exact.
        let may_descend = self.recall < 1.0 && descent.suits(rows.len());
        if self.algorithm == Algorithm::NnDescent {
            return Ok(may_descend && descent.search(rows, report, sink)?);
        }
        let clusters = Clusters::fit(job, self, search, rows)?;
        // Descent's cost is known only afterwards, so it may spend a share of what the other way would.
        // Under `dot` few rows are anyone's neighbour, and the rest join too few teams.
        descent.allowance =
            rows.len() as f64 * clusters.as_ref().map_or(0.4, |clusters| clusters.work);
        if may_descend
            && self.algorithm == Algorithm::Auto
            && search.metric != Metric::Dot
            && 1.5 * descent.usual_cost() < descent.allowance
            && descent.search(rows, report, sink)?
        {
            return Ok(true);
        }
        let Some(clusters) = clusters else {
            return Ok(false);
        };
        clusters
            .search(job, 0..rows.len(), report, sink)
            .map(|()| true)
    }

    /// The rows on the GPU, if descent would otherwise send each of them several times.
    fn mirror(
        &self,
        job: &Job,
        rows: &Rows<'_>,
        dim: usize,
        parts: &[Range<usize>],
    ) -> Result<Option<Mirror>> {
        let sizes = parts
            .iter()
            .map(Range::len)
            .filter(|_| self.algorithm == Algorithm::NnDescent);
        let Some(longest) = sizes.max() else {
            return Ok(None);
        };
        // About a nanosecond a pair.
        let saving =
            Duration::from_nanos((longest as u64).pow(2)).saturating_sub(Duration::from_millis(50));
        job.run(
            saving,
            |stream| Mirror::upload(stream, rows, dim),
            || Ok(None),
        )
    }

    fn may_cluster(&self, job: &Job, rows: usize, dim: usize) -> bool {
        match self.algorithm {
            Algorithm::Auto => self.recall < 1.0 && clusters::may_pay(job, &self.search, rows, dim),
            Algorithm::Exact => false,
            Algorithm::Ivf | Algorithm::NnDescent => true,
        }
    }
}

pub(crate) fn programs() -> Vec<Program> {
    [tree::programs(), descent::programs()].concat()
}
