//! The exact search's control flow: batches of queries, and the choice of device.

use std::ops::Range;
use std::time::Duration;

use super::best::{Best, MOST_MATCHES, SLACK};
use super::{Group, Neighbors, Rows, Search, cpu, gpu, overlap};
use crate::device::Job;
use crate::{Error, Result};

/// Bounds on a batch of queries. A base that does not fit the GPU is sent again for each batch.
const BATCH_QUERIES: usize = 1 << 18;
const BATCH_BYTES: usize = 256 << 20;
/// Rows are numbered in 32 bits on the GPU, with room for padding.
const MOST_ROWS: usize = 4_000_000_000;

/// Searches one base for any number of queries. The base stays on the GPU between calls if it fits.
pub struct Searcher<'a> {
    job: Job,
    search: Search,
    base: Rows<'a>,
    /// The length of the base's valid vectors, if it has any.
    dim: Option<usize>,
    /// Known once a device has read the whole base.
    invalid_rows: Option<Vec<usize>>,
    /// The same as flags, once the CPU has needed them.
    valid_rows: Vec<bool>,
    resident: Option<gpu::Resident>,
    /// Shrinks when a radius lets in more matches than a batch may hold.
    batch_queries: usize,
}

/// One batch of queries, as either device takes it.
pub(crate) struct Batch<'a> {
    pub job: &'a Job,
    pub search: &'a Search,
    pub dim: usize,
    pub base: &'a Rows<'a>,
    pub queries: &'a Rows<'a>,
    pub groups: &'a [Group],
    pub best: Best,
}

impl Search {
    /// Refuses a search of this many rows that cannot be made.
    pub(crate) fn check(&self, rows: usize) -> Result<()> {
        if self.k == 0 || self.radius.is_nan() {
            return Err(Error::Invalid(
                "a search needs a k of 1 or more, and a radius that is a number".into(),
            ));
        }
        if rows > MOST_ROWS {
            return Err(Error::Invalid(format!(
                "a search takes at most {MOST_ROWS} base rows, but there are {rows}"
            )));
        }
        Ok(())
    }
}

impl<'a> Searcher<'a> {
    pub fn new(job: &Job, base: Rows<'a>, search: Search) -> Result<Self> {
        search.check(base.len())?;
        let search = Search {
            metric: search.metric.simplest(),
            k: search.k.min(base.len().max(1)),
            ..search
        };
        let dim = base.valid_length(search.metric)?;
        Ok(Self {
            job: job.clone(),
            batch_queries: BATCH_QUERIES,
            search,
            base,
            dim,
            invalid_rows: None,
            valid_rows: Vec::new(),
            resident: None,
        })
    }

    /// Changes k for the searches that follow. It is at least 1.
    pub fn set_k(&mut self, k: usize) {
        self.search.k = k.clamp(1, self.base.len().max(1));
    }

    /// Changes the radius for the searches that follow.
    pub fn set_radius(&mut self, radius: f64) {
        self.search.radius = radius;
    }

    /// Answers the queries from `first` on, as many as make one batch; at least one, if any is left.
    /// `groups` are in the order of their queries, and share none. A query in no group has no match.
    pub fn search(
        &mut self,
        queries: &Rows<'_>,
        groups: &[Group],
        first: usize,
    ) -> Result<Neighbors<'_>> {
        let row_bytes = self.dim.unwrap_or(1) * queries.element().size();
        let room = self
            .job
            .budget()
            .limit()
            .map_or(BATCH_BYTES, |limit| BATCH_BYTES.min(limit / 8));
        let mut most = room / row_bytes;
        if self.search.radius == f64::INFINITY {
            let longest = groups.iter().map(|group| group.rows.len()).max();
            most = most.min(MOST_MATCHES / SLACK / self.search.k.min(longest.unwrap_or(0)).max(1));
        }
        loop {
            let len = self.batch_queries.min(most).max(1);
            let range = first..queries.len().min(first + len);
            let groups = groups_within(groups, &range);
            let (best, valid_queries) =
                self.search_batch(&queries.slice(range.clone()), &groups)?;
            if !best.is_crowded() {
                return Ok(Neighbors {
                    queries: range,
                    matches: best.finish(),
                    valid_queries,
                    invalid_rows: self.invalid_rows.as_deref().unwrap_or_default(),
                });
            }
            self.batch_queries = range.len() / 4;
        }
    }

    /// The matches of every query among all the rows.
    pub fn search_all(&mut self, queries: &Rows<'_>) -> Result<Vec<Vec<super::Match>>> {
        let groups = [Group {
            queries: 0..queries.len(),
            rows: 0..self.base.len(),
        }];
        let mut matches = Vec::with_capacity(queries.len());
        while matches.len() < queries.len() {
            matches.append(&mut self.search(queries, &groups, matches.len())?.matches);
        }
        Ok(matches)
    }

    fn search_batch(&mut self, queries: &Rows<'_>, groups: &[Group]) -> Result<(Best, Vec<bool>)> {
        let metric = self.search.metric;
        let Some(dim) = self.dim else {
            self.invalid_rows
                .get_or_insert_with(|| (0..self.base.len()).collect());
            return Ok((
                Best::new(&self.search, queries.len()),
                queries.validate(metric, None)?,
            ));
        };
        let batch = || Batch {
            job: &self.job,
            search: &self.search,
            dim,
            base: &self.base,
            queries,
            groups,
            best: Best::new(&self.search, queries.len()),
        };
        if let Some(stream) = self.job.place(self.saving(queries, groups, dim))? {
            let batch = batch();
            match gpu::search(&stream, &batch, &mut self.resident, &mut self.invalid_rows) {
                Ok(valid_queries) => return Ok((batch.best, valid_queries)),
                Err(error) => self.job.fall_back(error)?,
            }
            self.resident = None;
        }
        if self.valid_rows.is_empty() {
            self.valid_rows = self.base.validate(metric, Some(dim))?;
            self.invalid_rows = Some(
                (0..self.base.len())
                    .filter(|&row| !self.valid_rows[row])
                    .collect(),
            );
        }
        let (batch, valid_queries) = (batch(), queries.validate(metric, Some(dim))?);
        cpu::search(&batch, &valid_queries, &self.valid_rows)?;
        Ok((batch.best, valid_queries))
    }

    /// How much sooner the GPU would finish, from rough rates of one core and of the bus.
    fn saving(&self, queries: &Rows<'_>, groups: &[Group], dim: usize) -> Duration {
        const GPU_SECONDS: f64 = 5e-4;
        const UPLOAD_BYTES_PER_SECOND: f64 = 2.5e9;
        let seconds = |group: &Group| {
            let pair_nanos = match cpu::scans(&self.search, group, dim) {
                true => (dim + 16) as f64 / 40.0,
                false => self.search.metric.cpu_nanos(dim),
            };
            group.pairs() as f64 * pair_nanos * 1e-9
        };
        let base_rows = if self.resident.is_some() {
            0
        } else {
            self.base.len()
        };
        let bytes = dim
            * (base_rows * self.base.element().size() + queries.len() * queries.element().size());
        let saved =
            groups.iter().map(seconds).sum::<f64>() - bytes as f64 / UPLOAD_BYTES_PER_SECOND;
        Duration::from_secs_f64(
            (saved / rayon::current_num_threads() as f64 - GPU_SECONDS).max(0.0),
        )
    }
}

/// The groups' queries that lie in `range`, numbered from its start.
fn groups_within(groups: &[Group], range: &Range<usize>) -> Vec<Group> {
    let first = groups.partition_point(|group| group.queries.end <= range.start);
    let touched = groups[first..]
        .iter()
        .take_while(|group| group.queries.start < range.end);
    let within = |group: &Group| {
        let queries = overlap(&group.queries, range);
        Group {
            queries: queries.start - range.start..queries.end - range.start,
            rows: group.rows.clone(),
        }
    };
    touched
        .map(within)
        .filter(|group| group.pairs() > 0)
        .collect()
}
