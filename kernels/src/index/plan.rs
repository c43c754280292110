//! The control flow of a search, for both devices: where it runs, by which algorithm, and how deep.

use std::sync::Arc;
use std::time::Duration;

use super::calibration::Depth;
use super::cost::{Rates, Work, upload_seconds};
use super::filter::RowSet;
use super::gpu::Resident;
use super::plain::search_plainly;
use super::prepared::Index;
use super::walk::Walk;
use super::{Algorithm, Found, Report, Request, cpu, gpu};
use crate::Result;
use crate::device::{Job, Placement};
use crate::neighbors::bound::MOST_DIM;
use crate::neighbors::{Precision, Rows, Search};

/// A batch of this many queries is calibrated on a sample of them.
pub(super) const LARGE_BATCH: usize = 256;
/// Under a radius, queries get room for this many matches, and those that fill it get eight times as much.
const FIRST_ROOM: usize = 256;
/// One block sorts a query's matches. More than this are left to the exact search, whose sort uses all the device.
const MOST_K: usize = 1 << 16;

#[derive(Clone)]
pub(crate) struct Queries<'a> {
    pub rows: Rows<'a>,
    /// Which rows of the index the queries are, if they are. Finding itself is no credit to a query.
    pub selves: Option<&'a [u32]>,
}

/// Queries that are ready on a device.
pub(super) trait Loaded: Send {
    /// The nearest eligible rows in each query's `depth` nearest lists.
    fn scan(&mut self, depth: usize) -> Result<Found>;
    /// The nearest of all the eligible rows.
    fn exact(&mut self) -> Result<Found>;
    /// Replaces `each` lists for every query by the number of lists that it probes before them.
    fn rank(&mut self, lists: &mut [u32], each: usize) -> Result<()>;
    /// The nearest eligible rows that a walk finds, and the queries for which it found too few.
    fn walk(&mut self, walk: &Walk<'_>) -> Result<(Found, Vec<usize>)>;

    /// A scan to `depth`, or else the exact search.
    fn search(&mut self, depth: Option<usize>) -> Result<Found> {
        match depth {
            Some(depth) => self.scan(depth),
            None => self.exact(),
        }
    }
}

/// A request on its device.
#[derive(Clone)]
pub(super) struct Searching<'a> {
    pub job: &'a Job,
    pub index: &'a Index,
    pub rows: &'a Rows<'a>,
    pub request: Request,
    /// The eligible rows, unless all the valid ones are.
    pub filter: Option<&'a RowSet>,
    /// `None` on the CPU.
    pub resident: Option<Arc<Resident>>,
    /// Whether exact searches go to the GPU block by block, as the rows do not fit there.
    pub is_streamed: bool,
}

impl Index {
    /// `filter` holds valid rows, and at least one.
    pub(crate) fn search(
        &self,
        job: &Job,
        rows: &Rows<'_>,
        queries: &Queries<'_>,
        request: &Request,
        filter: Option<&RowSet>,
    ) -> Result<Found> {
        let filter = filter.filter(|filter| filter.len() < self.valid.len());
        let mut request = request.with_k(request.search.k.min(filter.unwrap_or(&self.valid).len()));
        request.search.metric = self.metric;
        if request.algorithm == Algorithm::Cagra && request.recall < 1.0 {
            self.build_graph(job, rows)?;
        }
        self.on_a_device(
            job,
            rows,
            &request,
            filter,
            queries.rows.len(),
            |searching| match request.search.radius.is_finite() && request.search.k > 4 * FIRST_ROOM
            {
                true => searching.with_growing_room(queries, FIRST_ROOM),
                false => searching.answer(queries),
            },
        )
    }

    /// The time that a scan for these queries would take, as a share of the exact search's.
    pub(crate) fn relative_work(
        &self,
        job: &Job,
        rows: &Rows<'_>,
        queries: &Queries<'_>,
        request: &Request,
    ) -> Result<f64> {
        let request = request.with_k(request.search.k.min(self.valid.len()));
        self.on_a_device(job, rows, &request, None, queries.rows.len(), |searching| {
            let Some(expected) = searching.expected_depth() else {
                return Ok(1.0);
            };
            let (work, rates) = (searching.work(queries.rows.len()), searching.rates());
            Ok(
                work.scan(&rates, searching.calibrate(queries, expected)?.lists)
                    / work.exact(&rates),
            )
        })
    }

    /// Does `work` on the GPU if the placement and the memory allow, and else without the rows being there.
    pub(super) fn on_a_device<T>(
        &self,
        job: &Job,
        rows: &Rows<'_>,
        request: &Request,
        filter: Option<&RowSet>,
        queries: usize,
        work: impl Fn(&Searching<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut searching = Searching {
            job,
            index: self,
            rows,
            request: *request,
            filter,
            resident: None,
            is_streamed: false,
        };
        let [on_cpu, on_gpu] = [Rates::cpu, Rates::gpu]
            .map(|rates| searching.seconds(queries, &rates(&request.search, self.dim)));
        let saving = Duration::from_secs_f64((on_cpu - on_gpu).max(0.0));
        let is_wanted = job.placement() == Placement::Gpu
            || self.resident.bytes() > 0
            || self.is_worth_sending(saving);
        if let Some(stream) = job.place(if is_wanted { saving } else { Duration::ZERO })? {
            let on_gpu = |resident| {
                work(&Searching {
                    resident: Some(resident),
                    ..searching.clone()
                })
            };
            let done = (self.make_resident(&stream, rows))
                .and_then(|resident| resident.map(on_gpu).transpose());
            if let Some(done) = job.or_cpu(done)?.flatten() {
                return Ok(done);
            }
            let streaming = upload_seconds(rows.len() * self.dim * rows.element().size())
                + searching
                    .work(queries)
                    .exact(&Rates::gpu(&request.search, self.dim));
            searching.is_streamed = job.placement() == Placement::Gpu || streaming < on_cpu;
            if !searching.is_streamed || searching.is_named() {
                job.count_fallback();
            }
        }
        work(&searching)
    }
}

impl Queries<'_> {
    pub(super) fn with_subset<T>(
        &self,
        indices: &[usize],
        work: impl FnOnce(&Queries<'_>) -> T,
    ) -> T {
        let order = self.rows.origins(indices.iter().copied());
        let selves = self
            .selves
            .map(|selves| Vec::from_iter(indices.iter().map(|&index| selves[index])));
        work(&Queries {
            rows: self.rows.clone().ordered(&order),
            selves: selves.as_deref(),
        })
    }
}

impl Searching<'_> {
    fn answer(&self, queries: &Queries<'_>) -> Result<Found> {
        if let Some(found) = self.answer_by_walk(queries)? {
            return Ok(found);
        }
        let count = queries.rows.len();
        let Some(expected) = self
            .expected_depth()
            .filter(|depth| self.scans(count, depth.lists))
        else {
            return self.exact(queries);
        };
        if count >= LARGE_BATCH || self.index.calibration.is_none() {
            self.answer_large_batch(queries, expected)
        } else if let Some(filter) = self.filter {
            self.answer_by_surplus(queries, filter)
        } else {
            let found = self.pooled(queries, Some(expected.lists))?;
            self.complete(queries, by_clusters(found, expected))
        }
    }

    /// The stored calibration knows nothing of a filter, which may take away just a query's neighbourhood.
    /// But the eligible rows among its nearest of all are found with the recall of that search.
    fn answer_by_surplus(&self, queries: &Queries<'_>, filter: &RowSet) -> Result<Found> {
        let Search { k, .. } = self.request.search;
        let wider = self.surplus().min(self.index.valid.len());
        let unfiltered = Self {
            filter: None,
            request: self.request.with_k(wider),
            ..self.clone()
        };
        let is_cheaper = |depth: &Depth| self.scans(queries.rows.len(), depth.lists);
        if unfiltered.expected_depth().filter(is_cheaper).is_none() {
            return self.exact(queries);
        }
        let all = unfiltered.answer(queries)?;
        let mut found = Found::assemble(&all.valid_queries, all.report, |query, matches| {
            matches.extend(
                all.matches(query)
                    .filter(|found| filter.contains(found.row))
                    .take(k),
            );
        });
        let is_short =
            |&query: &usize| found.span(query).len() < k && all.span(query).len() == wider;
        let short = Vec::from_iter((0..found.len()).filter(is_short));
        self.redo_exactly(queries, &mut found, &short)?;
        Ok(found)
    }

    /// How many rows hold k eligible ones, for nearly every query, if the filter is blind to the vectors.
    pub fn surplus(&self) -> usize {
        let (k, share) = (self.request.search.k as f64, self.share());
        ((k + 3.0 * (k * (1.0 - share)).sqrt() + 2.0) / share) as usize
    }

    /// Searches exactly for the queries whose lists held fewer than k eligible rows.
    pub fn complete(&self, queries: &Queries<'_>, mut found: Found) -> Result<Found> {
        let Search { k, radius, .. } = self.request.search;
        if radius == f64::INFINITY && found.rows.len() < found.len() * k {
            let is_short =
                |&query: &usize| found.valid_queries[query] && found.span(query).len() < k;
            let short = Vec::from_iter((0..found.len()).filter(is_short));
            self.redo_exactly(queries, &mut found, &short)?;
        }
        Ok(found)
    }

    pub fn redo_exactly(
        &self,
        queries: &Queries<'_>,
        found: &mut Found,
        which: &[usize],
    ) -> Result<()> {
        if !which.is_empty() {
            found.replace(
                which,
                &queries.with_subset(which, |queries| self.exact(queries))?,
            );
            found.report.missed *= 1.0 - which.len() as f64 / found.len() as f64;
            let moved = found.report.by_clusters.min(which.len());
            found.report.by_clusters -= moved;
            found.report.by_exact += moved;
        }
        Ok(())
    }

    fn with_growing_room(&self, queries: &Queries<'_>, room: usize) -> Result<Found> {
        let k = self.request.search.k;
        if room >= k || room > MOST_K {
            return self.answer(queries);
        }
        let mut found = Self {
            request: self.request.with_k(room),
            ..self.clone()
        }
        .answer(queries)?;
        let is_full = |&query: &usize| found.span(query).len() >= found.report.full_at(room);
        let full = Vec::from_iter((0..found.len()).filter(is_full));
        if !full.is_empty() {
            found.replace(
                &full,
                &queries.with_subset(&full, |queries| self.with_growing_room(queries, 8 * room))?,
            );
        }
        Ok(found)
    }

    /// The depth that the rows' own calibration gives, or a guess without one. `None` if no scan is allowed.
    fn expected_depth(&self) -> Option<Depth> {
        let Request {
            search,
            recall,
            algorithm,
        } = self.request;
        let is_allowed =
            self.is_named() || (algorithm == Algorithm::Auto && recall < 1.0 && !self.is_streamed);
        let lists = self
            .index
            .clusters
            .as_ref()
            .filter(|_| is_allowed && search.k <= MOST_K)?
            .len();
        let k = (search.k as f64 / self.share()) as usize;
        Some(match &self.index.calibration {
            Some(calibration) => calibration.depth(k, recall),
            None => Depth {
                lists: (lists / 64 + 4 * k * lists / self.index.valid.len()).clamp(1, lists),
                recall,
            },
        })
    }

    /// Whether to scan to this depth, and not to search exactly.
    pub fn scans(&self, queries: usize, depth: usize) -> bool {
        let rates = match self.is_scored() {
            true => Rates::either(self.index.dim),
            false => self.rates(),
        };
        let work = self.work(queries);
        self.is_named()
            || (self.request.search.precision != Precision::Single
                && work.scan(&rates, depth) < work.exact(&rates))
    }

    pub fn seconds(&self, queries: usize, rates: &Rates) -> f64 {
        let work = self.work(queries);
        let scan = self
            .expected_depth()
            .map_or(f64::INFINITY, |depth| work.scan(rates, depth.lists));
        scan.min(work.exact(rates))
    }

    fn is_named(&self) -> bool {
        matches!(self.request.algorithm, Algorithm::Ivf | Algorithm::Cagra)
    }

    /// The share of the valid rows that are eligible.
    pub fn share(&self) -> f64 {
        self.filter.map_or(1.0, |filter| {
            filter.len() as f64 / self.index.valid.len() as f64
        })
    }

    pub fn work(&self, queries: usize) -> Work {
        Work {
            queries,
            rows: self.index.valid.len(),
            eligible: self.filter.unwrap_or(&self.index.valid).len(),
            lists: self.index.layout.lists(),
        }
    }

    pub fn rates(&self) -> Rates {
        match self.resident {
            Some(_) => Rates::gpu(&self.request.search, self.index.dim),
            None => Rates::cpu(&self.request.search, self.index.dim),
        }
    }

    /// Whether half-precision scores find the candidates. Otherwise every row of a list is measured.
    pub fn is_scored(&self) -> bool {
        let search = &self.request.search;
        search.is_product() && search.precision != Precision::Single && self.index.dim <= MOST_DIM
    }

    pub fn load<'q>(&'q self, queries: &'q Queries<'q>) -> Result<Box<dyn Loaded + 'q>> {
        Ok(match &self.resident {
            Some(resident) => Box::new(gpu::Batch::load(self, resident, queries)?),
            None => Box::new(cpu::Batch::load(self, queries)?),
        })
    }

    pub fn exact(&self, queries: &Queries<'_>) -> Result<Found> {
        self.pooled(queries, None).map(by_exact)
    }

    /// A scan to `depth`, or else the exact search. On the GPU it may share a batch with other threads'.
    fn pooled(&self, queries: &Queries<'_>, depth: Option<usize>) -> Result<Found> {
        let run = |queries: &Queries<'_>| self.load(queries)?.search(depth);
        if self.resident.is_none() || self.filter.is_some() || queries.selves.is_some() {
            return run(queries);
        }
        let (kind, own) = (
            (self.request.search, depth),
            (&queries.rows, self.index.dim),
        );
        self.index.pool.search(self.job, kind, own, |rows| {
            run(&Queries {
                rows: rows.clone(),
                selves: None,
            })
        })
    }

    /// The exact answer, if the index's own operand is of no use for it.
    pub fn unprepared_exact(&self, queries: &Queries<'_>) -> Option<Result<Found>> {
        let is_compacted_on_cpu =
            self.resident.is_none() && self.work(queries.rows.len()).compacts(&self.rates());
        let is_prepared = self.is_scored()
            && self.request.search.k <= MOST_K
            && !self.is_streamed
            && !is_compacted_on_cpu;
        let mirror = self
            .resident
            .as_deref()
            .filter(|_| self.rows.is_table())
            .map(Resident::raw);
        (!is_prepared).then(|| {
            search_plainly(
                self.job,
                self.rows,
                mirror,
                &queries.rows,
                self.request.search,
                self.filter,
            )
        })
    }
}

pub(super) fn by_clusters(found: Found, depth: Depth) -> Found {
    let report = Report {
        by_clusters: found.len(),
        missed: 1.0 - depth.recall,
        ..Report::default()
    };
    Found { report, ..found }
}

pub(super) fn by_exact(found: Found) -> Found {
    let report = Report {
        by_exact: found.len(),
        ..Report::default()
    };
    Found { report, ..found }
}
