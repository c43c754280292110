//! Rough times of each way to search, for choosing among them. They never change what is promised.

use std::time::Duration;

use super::clusters::count_for;
use super::{Algorithm, Request};
use crate::device::Job;
use crate::neighbors::Search;

/// The seconds that a device takes, from an H100 and from one Xeon core.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rates {
    /// A query and a row, in the exact search and in a probed list.
    exact_pair: f64,
    probed_pair: f64,
    /// A query and a centre.
    centre_pair: f64,
    /// Reading a row, however few the queries.
    read: f64,
    /// Gathering a row that passed a filter.
    compact: f64,
    /// Any search at all.
    call: f64,
}

impl Rates {
    pub fn gpu(search: &Search, dim: usize) -> Self {
        let (dim, product) = (dim as f64, (dim + 64) as f64 * 2.9e-15);
        let scored = Self {
            exact_pair: product,
            probed_pair: 2.5 * product + 1e-12,
            centre_pair: product + 3e-12,
            read: dim * 8e-13,
            compact: 8e-9 + dim * 4e-12,
            call: 6e-5,
        };
        match search.is_product() {
            true => scored,
            false => Self {
                exact_pair: dim * 8e-14 * (search.metric.cpu_nanos(1000) / 308.0).max(0.2),
                probed_pair: search.metric.cpu_nanos(dim as usize) * 5e-12,
                read: 1e-9 + dim * 5e-12,
                ..scored
            },
        }
    }

    pub fn cpu(search: &Search, dim: usize) -> Self {
        let threads = rayon::current_num_threads() as f64;
        let product = (dim + 16) as f64 * 2.5e-11 / threads;
        let direct = search.metric.cpu_nanos(dim) * 1e-9 / threads;
        let pair = if search.is_product() { product } else { direct };
        Self {
            exact_pair: pair,
            probed_pair: 1.3 * pair,
            centre_pair: product + 1e-9 / threads,
            read: dim as f64 * 2e-10 / threads.min(6.0),
            compact: 3e-9 + dim as f64 * 1e-9 / threads,
            call: 0.0,
        }
    }

    /// Between the two devices' proportions, for product metrics. Choosing the algorithm by these gives the
    /// same answer wherever a search happens to run.
    pub fn either(dim: usize) -> Self {
        let pair = (dim + 32) as f64;
        Self {
            exact_pair: pair,
            probed_pair: 2.2 * pair,
            centre_pair: 1.5 * pair,
            read: 16.0 * pair,
            compact: 80.0 * pair,
            call: 0.0,
        }
    }
}

/// The size of a search.
#[derive(Debug, Clone, Copy)]
pub(super) struct Work {
    pub queries: usize,
    pub rows: usize,
    pub eligible: usize,
    pub lists: usize,
}

impl Work {
    /// Whether an exact search is quicker on a copy of the eligible rows.
    pub fn compacts(&self, rates: &Rates) -> bool {
        self.eligible < self.rows && self.exact(rates) < self.over(self.rows, rates)
    }

    pub fn exact(&self, rates: &Rates) -> f64 {
        let compacted = self.over(self.eligible, rates) + self.eligible as f64 * rates.compact;
        self.over(self.rows, rates).min(compacted)
    }

    pub fn scan(&self, rates: &Rates, depth: usize) -> f64 {
        let (queries, lists) = (self.queries as f64, self.lists as f64);
        let pairs = queries * depth as f64 / lists * self.rows as f64;
        let choosing = lists * rates.read.max(queries * rates.centre_pair);
        let reading = pairs.min(self.rows as f64) * rates.read;
        1.2 * rates.call + choosing + reading.max(pairs * rates.probed_pair)
    }

    fn over(&self, rows: usize, rates: &Rates) -> f64 {
        rates.call + rows as f64 * rates.read.max(self.queries as f64 * rates.exact_pair)
    }
}

/// The seconds that sending rows to the GPU takes.
pub(super) fn upload_seconds(bytes: usize) -> f64 {
    1e-3 + bytes as f64 / 25e9
}

/// The seconds that clustering and calibrating take.
pub(super) fn build_seconds(rates: &Rates, rows: usize) -> f64 {
    // Training costs about as much as four assignments of every row.
    let pairs = rows as f64 * (5 * count_for(rows) + 2048) as f64;
    200.0 * rates.call + pairs * rates.exact_pair.min(rates.centre_pair) + rows as f64 * 5e-8
}

/// Whether building a segment for this many queries is quicker than searching `rows` rows exactly.
pub fn building_pays(
    job: &Job,
    request: &Request,
    rows: usize,
    dim: usize,
    queries: usize,
) -> bool {
    /// What a scan of real embeddings probes, before there is a calibration to tell.
    const USUAL_SHARE: usize = 16;
    let lists = count_for(rows);
    let work = Work {
        queries,
        rows,
        eligible: rows,
        lists,
    };
    let seconds =
        |rates: &Rates| build_seconds(rates, rows) + work.scan(rates, lists / USUAL_SHARE);
    let [cpu, gpu] = [Rates::cpu, Rates::gpu].map(|rates| rates(&request.search, dim));
    let saving = Duration::from_secs_f64((seconds(&cpu) - work.exact(&gpu)).max(0.0));
    // If the GPU is missing, the search will say so.
    let is_on_cpu = || matches!(job.place(saving), Ok(None));
    match request.algorithm {
        Algorithm::Exact => false,
        Algorithm::Ivf | Algorithm::Cagra => true,
        Algorithm::Auto => {
            request.recall < 1.0
                && rows >= super::prepared::LEAST_ROWS
                && seconds(&cpu) < work.exact(&cpu)
                && (seconds(&gpu) < work.exact(&gpu) || is_on_cpu())
        }
    }
}
