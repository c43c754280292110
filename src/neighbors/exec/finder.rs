//! The ways to find a query's nearest rows in a plain table, or in segments.

use std::ops::Range;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::index::{self, Part, Report, Request, Segment, Source, Ties};
use datafusion_cuda_kernels::neighbors::{Group, Rows, Search, Searcher};
use datafusion_cuda_kernels::vectors::Vectors;

use super::Function;
use super::answers::{Lists, Order};
use crate::execution::failure;
use crate::table::Table;

/// The matches that one search of segments may give, unless one query has more.
const MOST_MATCHES: usize = 1 << 24;
/// Under a radius, segments are first searched for this many matches, so that many queries go at once.
pub(crate) const RADIUS_DEPTH: usize = 256;

/// Queries of a chunk, and for each the rows of its finder that it may match.
#[derive(Default)]
pub(crate) struct Queries {
    pub indices: Vec<u32>,
    /// They cover the queries, in order.
    pub groups: Vec<Group>,
}

impl Queries {
    /// The first `len` queries, with the same rows.
    pub fn all(len: usize, rows: Range<usize>) -> Self {
        Self {
            indices: (0..len as u32).collect(),
            groups: vec![Group {
                queries: 0..len,
                rows,
            }],
        }
    }

    pub fn extend(&mut self, indices: impl IntoIterator<Item = u32>, rows: &Range<usize>) {
        let start = self.indices.len();
        self.indices.extend(indices);
        match self.groups.last_mut().filter(|group| group.rows == *rows) {
            Some(group) => group.queries.end = self.indices.len(),
            None => self.groups.push(Group {
                queries: start..self.indices.len(),
                rows: rows.clone(),
            }),
        }
    }

    pub fn rows_of(&self, query: usize) -> &Range<usize> {
        &self.groups[self
            .groups
            .partition_point(|group| group.queries.end <= query)]
        .rows
    }

    fn vectors<'a>(&'a self, table: &'a Table, range: Range<usize>) -> Rows<'a> {
        let indices = &self.indices[range];
        match indices.len() == table.len() && indices.is_sorted() {
            true => table.rows(),
            false => table.rows().ordered(indices),
        }
    }
}

/// What is asked of a finder: the matches of the queries from `first` on, or of as many as make a batch.
pub(crate) struct Question<'a> {
    pub table: &'a Table,
    pub queries: &'a Queries,
    pub first: usize,
    pub k: usize,
    pub radius: f64,
}

pub(crate) struct Round {
    pub lists: Lists,
    pub valid_queries: Vec<bool>,
    /// The base's invalid rows, in the finder's first round alone.
    pub invalid_rows: usize,
    pub report: Report,
}

pub(crate) trait Finder {
    fn find(&mut self, question: &Question<'_>) -> Result<Round>;

    /// The first `most` of `rows` that have no distance from a query, in the order of ties. Those are
    /// the invalid rows, or all if the query is itself invalid.
    fn without_distance(
        &self,
        rows: &Range<usize>,
        is_valid: bool,
        most: usize,
    ) -> Result<Vec<usize>>;

    /// The k at which a search within a radius starts.
    fn radius_depth(&self) -> usize {
        RADIUS_DEPTH
    }
}

/// Searches the part of the base whose vectors have one length, exactly.
pub(super) struct Exact<'a> {
    function: Function,
    searcher: Searcher<'a>,
    invalid_rows: Option<Vec<usize>>,
    /// How many of the invalid rows the segments of its partitions have reported.
    pub counted: usize,
}

impl<'a> Exact<'a> {
    pub fn new(function: Function, job: &Job, rows: Rows<'a>, search: Search) -> Result<Self> {
        let searcher = Searcher::new(job, rows, Search { k: 1, ..search });
        Ok(Self {
            function,
            searcher: searcher.map_err(failure(function.name()))?,
            invalid_rows: None,
            counted: 0,
        })
    }

    pub fn has_run(&self) -> bool {
        self.invalid_rows.is_some()
    }
}

impl Finder for Exact<'_> {
    fn find(&mut self, question: &Question<'_>) -> Result<Round> {
        let Question {
            table,
            queries,
            first,
            k,
            radius,
        } = *question;
        self.searcher.set_k(k);
        self.searcher.set_radius(radius);
        let vectors = queries.vectors(table, 0..queries.indices.len());
        let found = self.searcher.search(&vectors, &queries.groups, first);
        let found = found.map_err(failure(self.function.name()))?;
        let mut invalid_rows = 0;
        if self.invalid_rows.is_none() {
            invalid_rows =
                self.invalid_rows.insert(found.invalid_rows.to_vec()).len() - self.counted;
        }
        Ok(Round {
            report: Report {
                by_exact: found.matches.len(),
                ..Report::default()
            },
            lists: Lists::Nested(found.matches),
            valid_queries: found.valid_queries,
            invalid_rows,
        })
    }

    fn without_distance(
        &self,
        rows: &Range<usize>,
        is_valid: bool,
        most: usize,
    ) -> Result<Vec<usize>> {
        let invalid = self.invalid_rows.as_deref().unwrap_or_default();
        let place = |row| invalid.partition_point(|&other| other < row);
        Ok(match is_valid {
            true => invalid[place(rows.start)..place(rows.end)]
                .iter()
                .copied()
                .take(most)
                .collect(),
            false => rows.clone().take(most).collect(),
        })
    }

    fn radius_depth(&self) -> usize {
        usize::MAX
    }
}

/// A search of segments, which takes no notice of the queries' groups.
pub(crate) struct Segments<'a> {
    pub function: &'static str,
    pub job: &'a Job,
    pub parts: Vec<Part<'a>>,
    pub request: Request,
    /// At least the rows that the parts' filters pass.
    pub rows: usize,
}

impl Segments<'_> {
    pub fn find(&self, question: &Question<'_>, ties: Option<Ties<'_>>) -> Result<Round> {
        let Question {
            table,
            queries,
            first,
            k,
            radius,
        } = *question;
        let k = k.min(self.rows).max(1);
        let end = queries.indices.len().min(first + (MOST_MATCHES / k).max(1));
        let request = Request {
            search: Search {
                k,
                radius,
                ..self.request.search
            },
            ..self.request
        };
        let found = index::search(
            self.job,
            &self.parts,
            &queries.vectors(table, first..end),
            &request,
            ties,
        );
        let found = found.map_err(failure(self.function))?;
        Ok(Round {
            valid_queries: found.valid_queries.clone(),
            invalid_rows: 0,
            report: found.report,
            lists: Lists::Flat(found),
        })
    }
}

/// A segment that one statement builds from a partition of its base.
pub(super) struct Temporary {
    function: Function,
    job: Job,
    request: Request,
    pub segment: Segment,
}

/// Rows of a table, as runs of its batches.
struct Runs {
    table: Arc<Table>,
    runs: Vec<(usize, Range<usize>)>,
}

impl Source for Runs {
    fn vectors(&self) -> Vec<Vectors<'_>> {
        let batches = self.table.vectors();
        self.runs
            .iter()
            .map(|(batch, rows)| batches[*batch].slice(rows.clone()))
            .collect()
    }
}

impl Temporary {
    pub fn build(
        function: Function,
        job: &Job,
        request: Request,
        table: &Arc<Table>,
        order: Order<'_>,
    ) -> Result<Self> {
        let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
        for (batch, row) in order
            .into_iter()
            .flatten()
            .map(|&row| table.locate(row as usize))
        {
            match runs.last_mut() {
                Some((last, rows)) if (*last, rows.end) == (batch, row) => rows.end += 1,
                _ => runs.push((batch, row..row + 1)),
            }
        }
        let table = Arc::clone(table);
        let source: Arc<dyn Source> = match order {
            Some(_) => Arc::new(Runs { table, runs }),
            None => table,
        };
        let segment = Segment::build(job, source, request.search.metric, request.algorithm);
        Ok(Self {
            segment: segment.map_err(failure(function.name()))?,
            job: job.clone(),
            function,
            request,
        })
    }
}

impl Finder for Temporary {
    fn find(&mut self, question: &Question<'_>) -> Result<Round> {
        let segments = Segments {
            function: self.function.name(),
            job: &self.job,
            parts: vec![Part {
                segment: &self.segment,
                filter: None,
            }],
            request: self.request,
            rows: self.segment.len(),
        };
        segments.find(question, None)
    }

    /// Only plain SQL wants such pairs, and it is approximate only over an index.
    fn without_distance(&self, _: &Range<usize>, _: bool, _: usize) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }
}
