//! An immutable set of rows, and what is derived from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::filter::RowSet;
use super::{Algorithm, Found, Report, Request};
use crate::device::Job;
use crate::distance::Metric;
use crate::neighbors::{Match, Rows, Search, Searcher};
use crate::vectors::Vectors;
use crate::{Error, Result};

/// The owner of a segment's rows.
pub trait Source: Send + Sync {
    /// The rows, in parts of one element type. They must be the same on every call.
    fn vectors(&self) -> Vec<Vectors<'_>>;
}

/// A segment's derived structure, as named arrays of little-endian numbers.
pub type Arrays = BTreeMap<String, Vec<u8>>;

pub struct Segment {
    source: Arc<dyn Source>,
    metric: Metric,
    len: usize,
    dim: Option<usize>,
    valid: RowSet,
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

/// Whether building a segment for this many queries is quicker than searching `rows` rows exactly.
pub fn building_pays(
    _: &Job,
    request: &Request,
    _rows: usize,
    _dim: usize,
    _queries: usize,
) -> bool {
    matches!(request.algorithm, Algorithm::Ivf | Algorithm::Cagra)
}

impl Segment {
    pub fn build(job: &Job, source: Arc<dyn Source>, metric: Metric, _: Algorithm) -> Result<Self> {
        job.check()?;
        Self::open(source, metric, &Arrays::new())
    }

    /// Takes back what [`Self::arrays`] gave for the same rows and metric. Arrays that do not fit the
    /// rows are an [`Error::Invalid`].
    pub fn open(source: Arc<dyn Source>, metric: Metric, arrays: &Arrays) -> Result<Self> {
        if let Some(name) = arrays.keys().next() {
            return Err(Error::Invalid(format!("the array {name} is unknown")));
        }
        let rows = Rows::new(source.vectors());
        Search::nearest(metric, 1).check(rows.len())?;
        let dim = rows.valid_length(metric)?;
        Ok(Self {
            valid: RowSet::from_flags(&rows.validate(metric, dim)?),
            len: rows.len(),
            metric,
            dim,
            source,
        })
    }

    /// What to store beside the rows. It is the same whichever device reads it.
    pub fn arrays(&self) -> Arrays {
        Arrays::new()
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

    pub fn info(&self) -> Info {
        Info {
            rows: self.len,
            invalid_rows: self.len - self.valid.len(),
            dim: self.dim,
            ..Info::default()
        }
    }

    pub(super) fn search(
        &self,
        job: &Job,
        queries: &Rows<'_>,
        request: &Request,
        filter: Option<&[u8]>,
    ) -> Result<Found> {
        let all = RowSet::from_flags(&vec![true; self.len]);
        let eligible = filter.map(|bitmap| all.within(bitmap, self.len));
        let order = eligible.transpose()?.unwrap_or(all).to_vec();
        let rows = Rows::new(self.source.vectors()).ordered(&order);
        let lists = Searcher::new(job, rows, request.search)?.search_all(queries)?;
        let mut found = Found::new(Report {
            by_exact: queries.len(),
            ..Report::default()
        });
        for (list, valid) in (lists.iter()).zip(queries.validate(request.search.metric, None)?) {
            let renumber = |found: &Match| Match {
                row: order[found.row] as usize,
                ..*found
            };
            found.push(valid, list.iter().map(renumber));
        }
        Ok(found)
    }
}
