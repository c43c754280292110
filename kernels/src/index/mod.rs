//! Searches of rows that are prepared once and asked many times.
//!
//! A [`Segment`] is an immutable set of rows with the structure derived from them. [`search`] answers
//! queries from any number of segments, each under its own filter.
//!
//! Rows are kept in half precision, cluster by cluster. A search scores the lists of its nearest
//! clusters and measures the best rows in double precision, under the bound of
//! [`neighbors`](crate::neighbors), so it is exact within those lists. Its recall then depends only on
//! how many it probes, which is calibrated against true neighbours.

mod calibration;
mod clusters;
mod cost;
mod cpu;
mod filter;
mod found;
mod gpu;
mod kmeans;
mod layout;
mod merge;
mod plain;
mod plan;
mod pooling;
mod prepared;
mod sampling;
mod segment;
mod stored;
mod walk;

pub use cost::building_pays;
pub use found::{Found, Report};
pub(crate) use gpu::programs;
pub use merge::{Part, Ties, search};
pub(crate) use plan::Queries;
pub(crate) use prepared::Index;
pub use segment::{Info, Segment, Source};
pub use stored::Arrays;

use crate::distance::Metric;
use crate::neighbors::Search;

/// What to find, and how well.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Request {
    pub search: Search,
    /// The share of true neighbours wanted, above 0 and at most 1.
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
    /// The graph walk, whatever it costs.
    Cagra,
}

impl Algorithm {
    pub const ALL: [Self; 4] = [Self::Auto, Self::Exact, Self::Ivf, Self::Cagra];

    /// What to build for rows that will be searched many times. Under these two metrics clusters are a poor
    /// guide and slow to scan, so many rows get a graph too.
    pub fn for_keeping(self, metric: Metric, rows: usize) -> Self {
        match (self, metric.simplest()) {
            (Self::Auto, Metric::L1 | Metric::BitHamming) if rows >= 100_000 => Self::Cagra,
            _ => self,
        }
    }

    /// The algorithm's name in SQL.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Exact => "exact",
            Self::Ivf => "ivf",
            Self::Cagra => "cagra",
        }
    }
}
