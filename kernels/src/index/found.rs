//! The answer to a batch of queries, in columns.

use std::ops::Range;

use crate::neighbors::Match;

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

    pub(crate) fn new(report: Report) -> Self {
        Self {
            starts: vec![0],
            rows: Vec::new(),
            distances: Vec::new(),
            valid_queries: Vec::new(),
            report,
        }
    }

    /// Adds a query.
    pub(crate) fn push(&mut self, is_valid: bool, matches: impl Iterator<Item = Match> + Clone) {
        (self.rows).extend(matches.clone().map(|found| found.row as u32));
        self.distances.extend(matches.map(|found| found.distance));
        self.starts.push(self.rows.len());
        self.valid_queries.push(is_valid);
    }
}
