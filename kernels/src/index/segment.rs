//! An immutable set of rows, and what is derived from them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::clusters::Clusters;
use super::filter::RowSet;
use super::plain::search_plainly;
use super::{Algorithm, Arrays, Found, Index, Queries, Request, stored};
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::neighbors::Rows;
use crate::vectors::Vectors;

/// The owner of a segment's rows.
pub trait Source: Send + Sync {
    /// The rows, in parts of one element type. They must be the same on every call.
    fn vectors(&self) -> Vec<Vectors<'_>>;
}

pub struct Segment {
    source: Arc<dyn Source>,
    metric: Metric,
    len: usize,
    /// `None` if no row is valid.
    index: Option<Index>,
}

/// Figures about a segment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Info {
    pub rows: usize,
    pub invalid_rows: usize,
    /// The length of the valid vectors, if there are any.
    pub dim: Option<usize>,
    pub clusters: usize,
    /// What the segment holds beside its source's rows.
    pub host_bytes: usize,
    /// Zero unless the segment is on the GPU.
    pub device_bytes: usize,
}

impl Segment {
    /// Clusters and calibrates the rows, unless `algorithm` is `Exact`, or is `Auto` and they are few. A
    /// segment that was built on the GPU stays there.
    pub fn build(
        job: &Job,
        source: Arc<dyn Source>,
        metric: Metric,
        algorithm: Algorithm,
    ) -> Result<Self> {
        let rows = Rows::new(source.vectors());
        let mut index = Index::build(job, &rows, metric, algorithm)?;
        if let Some(index) = &mut index {
            index.calibrate(job, &rows)?;
            if algorithm == Algorithm::Cagra {
                index.build_graph(job, &rows)?;
            }
        }
        Ok(Self {
            len: rows.len(),
            metric,
            index,
            source,
        })
    }

    /// Takes back what [`Self::arrays`] gave for the same rows and metric. Arrays that do not fit the
    /// rows are an [`Error::Invalid`](crate::Error::Invalid).
    pub fn open(source: Arc<dyn Source>, metric: Metric, arrays: &Arrays) -> Result<Self> {
        let rows = Rows::new(source.vectors());
        Ok(Self {
            index: stored::read(&rows, metric.simplest(), arrays)?,
            len: rows.len(),
            metric,
            source,
        })
    }

    /// What to store beside the rows. It is the same whichever device reads it.
    pub fn arrays(&self) -> Arrays {
        self.index.as_ref().map(stored::write).unwrap_or_default()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn metric(&self) -> Metric {
        self.metric
    }

    /// Gives each query of a walk on the GPU this many blocks, for tests and benchmarks. Answers do not
    /// depend on it. Zero, the default, chooses by the size of the search.
    #[doc(hidden)]
    pub fn set_walk_blocks(&self, blocks: usize) {
        if let Some(index) = &self.index {
            index.walk_blocks.store(blocks, Relaxed);
        }
    }

    pub fn info(&self) -> Info {
        let Some(index) = &self.index else {
            return Info {
                rows: self.len,
                invalid_rows: self.len,
                ..Info::default()
            };
        };
        let links = (index.graph.get()).map_or((0, 0), |graph| graph.links.bytes());
        Info {
            rows: self.len,
            invalid_rows: self.len - index.valid.len(),
            dim: Some(index.dim),
            clusters: index.clusters.as_ref().map_or(0, Clusters::len),
            host_bytes: index.host_bytes() + links.0,
            device_bytes: index.resident.bytes() + links.1,
        }
    }

    pub(super) fn search(
        &self,
        job: &Job,
        queries: &Rows<'_>,
        request: &Request,
        filter: Option<&[u8]>,
    ) -> Result<Found> {
        let rows = Rows::new(self.source.vectors());
        let within = |set: &RowSet| {
            filter
                .map(|bitmap| set.within(bitmap, self.len))
                .transpose()
        };
        let is_own = request.search.metric.simplest() == self.metric.simplest();
        let eligible = match self
            .index
            .as_ref()
            .filter(|_| is_own && !queries.is_empty())
        {
            Some(index) => match within(&index.valid)? {
                Some(none) if none.len() == 0 => Some(none),
                eligible => {
                    let queries = Queries {
                        rows: queries.clone(),
                        selves: None,
                    };
                    return index.search(job, &rows, &queries, request, eligible.as_ref());
                }
            },
            None => within(&RowSet::all(self.len))?,
        };
        search_plainly(job, &rows, None, queries, request.search, eligible.as_ref())
    }
}
