//! The answer to a batch of queries, in columns.

use std::ops::Range;

use rayon::prelude::*;

use crate::neighbors::{Match, pieces};

/// The queries whose matches one thread writes at a time.
const TASK_QUERIES: usize = 256;

/// Each query's matches, nearest first, end to end.
#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    /// Where each query's matches start, and then their total.
    pub starts: Vec<usize>,
    pub rows: Vec<u32>,
    pub distances: Vec<f64>,
    /// Whether each query is a valid vector. The others have no matches.
    pub valid_queries: Vec<bool>,
    pub report: Report,
}

/// How the matches were found. A query counts once for each segment.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Report {
    pub by_exact: usize,
    pub by_clusters: usize,
    pub by_walk: usize,
    /// The estimated share of true neighbours that the matches lack.
    pub missed: f64,
}

impl Report {
    /// The name in SQL of the least exact algorithm that was used.
    pub fn algorithm(&self) -> &'static str {
        let algorithm = match self {
            Self { by_walk: 1.., .. } => super::Algorithm::Cagra,
            Self {
                by_clusters: 1.., ..
            } => super::Algorithm::Ivf,
            _ => super::Algorithm::Exact,
        };
        algorithm.name()
    }

    /// From how many matches of `k` a query may have more within its radius. An approximate search looks only
    /// far enough to find most of k.
    pub fn full_at(&self, k: usize) -> usize {
        match self.by_clusters + self.by_walk {
            0 => k,
            _ => k.div_ceil(2),
        }
    }

    pub fn estimated_recall(&self) -> f64 {
        1.0 - self.missed
    }
}

impl Found {
    /// The number of queries.
    pub fn len(&self) -> usize {
        self.valid_queries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.valid_queries.is_empty()
    }

    /// Where a query's matches lie in `rows` and `distances`.
    pub fn span(&self, query: usize) -> Range<usize> {
        self.starts[query]..self.starts[query + 1]
    }

    pub fn matches(&self, query: usize) -> impl ExactSizeIterator<Item = Match> + Clone {
        let span = self.span(query);
        let pairs = self.rows[span.clone()].iter().zip(&self.distances[span]);
        pairs.map(|(&row, &distance)| Match {
            distance,
            row: row as usize,
        })
    }

    fn new(report: Report) -> Self {
        Self {
            starts: vec![0],
            rows: Vec::new(),
            distances: Vec::new(),
            valid_queries: Vec::new(),
            report,
        }
    }

    /// The answer that these lists make.
    pub(super) fn from_lists(lists: &[Vec<Match>], valid_queries: &[bool]) -> Self {
        Self::assemble(valid_queries, Report::default(), |query, matches| {
            matches.extend(&lists[query])
        })
    }

    /// Gives `queries`, which are in order, their matches in `others`.
    pub(super) fn replace(&mut self, queries: &[usize], others: &Self) {
        let write = |query, matches: &mut Vec<Match>| match queries.binary_search(&query) {
            Ok(index) => matches.extend(others.matches(index)),
            Err(_) => matches.extend(self.matches(query)),
        };
        *self = Self::assemble(&self.valid_queries, self.report, write);
    }

    /// An answer from the matches that `write` adds to an empty list for each query.
    pub(crate) fn assemble(
        valid: &[bool],
        report: Report,
        write: impl Fn(usize, &mut Vec<Match>) + Sync,
    ) -> Self {
        let task = |queries: Range<usize>| {
            let (mut found, mut matches) = (Self::new(report), Vec::new());
            for query in queries {
                matches.clear();
                write(query, &mut matches);
                found.push(valid[query], matches.iter().copied());
            }
            found
        };
        if valid.len() <= TASK_QUERIES {
            return task(0..valid.len());
        }
        let tasks = Vec::from_iter(pieces(0..valid.len(), TASK_QUERIES));
        let done: Vec<_> = tasks.into_par_iter().map(task).collect();
        let total = done.iter().map(|found| found.rows.len()).sum();
        let mut all = Self {
            rows: vec![0; total],
            distances: vec![0.0; total],
            valid_queries: valid.to_vec(),
            ..Self::new(report)
        };
        let (mut rows, mut distances) = (&mut all.rows[..], &mut all.distances[..]);
        let mut copies = Vec::new();
        for found in &done {
            let (first, len) = (total - rows.len(), found.rows.len());
            (all.starts).extend(found.starts[1..].iter().map(|start| first + start));
            let to = (rows.split_off_mut(..len)).zip(distances.split_off_mut(..len));
            copies.extend(to.map(|to| (found, to)));
        }
        let each = copies.into_par_iter();
        each.for_each(|(found, (rows, distances))| {
            rows.copy_from_slice(&found.rows);
            distances.copy_from_slice(&found.distances);
        });
        all
    }

    /// Adds a query.
    fn push(&mut self, is_valid: bool, matches: impl Iterator<Item = Match> + Clone) {
        (self.rows).extend(matches.clone().map(|found| found.row as u32));
        self.distances.extend(matches.map(|found| found.distance));
        self.starts.push(self.rows.len());
        self.valid_queries.push(is_valid);
    }
}
