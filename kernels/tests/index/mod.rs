//! The rows and the oracle that the tests of index segments share.

mod exact;
mod recall;
mod stored;

use std::sync::Arc;

use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::{Algorithm, Found, Part, Request, Segment, Source, search};
use datafusion_cuda_kernels::neighbors::{Match, Rows, Search};
use datafusion_cuda_kernels::vectors::Vectors;
use rayon::prelude::*;

use crate::Suite;
use crate::neighbors::{PLAIN, generate};
pub use stored::stored_sample;

pub fn add(suite: &mut Suite) {
    exact::add(suite);
    recall::add(suite);
    stored::add(suite);
}

pub struct Table<T> {
    pub values: Vec<T>,
    pub dim: usize,
}

impl<T: Send + Sync> Source for Table<T>
where
    for<'a> &'a [T]: Into<datafusion_cuda_kernels::vectors::Values<'a>>,
{
    fn vectors(&self) -> Vec<Vectors<'_>> {
        let parts = self.values.chunks(1000 * self.dim);
        parts.map(|part| Vectors::dense(part, self.dim)).collect()
    }
}

/// A segment beside its rows.
pub struct Indexed {
    pub source: Arc<dyn Source>,
    pub segment: Segment,
}

pub fn table(values: Vec<f64>, dim: usize) -> Arc<dyn Source> {
    Arc::new(Table { values, dim })
}

pub fn dense(values: &[f64], dim: usize) -> Rows<'_> {
    Rows::new([Vectors::dense(values, dim)])
}

pub fn line(rows: usize) -> Arc<dyn Source> {
    table((0..rows).flat_map(|row| [row as f64, 0.0]).collect(), 2)
}

/// Points on a curved surface of 6 dimensions.
pub fn surface(seed: u64, rows: usize, dim: usize) -> Vec<f64> {
    let lift = generate(99, dim, 6, PLAIN);
    let value = |point: &[f64], axis: &[f64]| {
        (0.4 * point.iter().zip(axis).map(|(a, b)| a * b).sum::<f64>() + axis[0]).cos()
    };
    let points = generate(seed, rows, 6, PLAIN);
    points
        .chunks(6)
        .flat_map(|point| lift.chunks(6).map(move |axis| value(point, axis)))
        .collect()
}

pub fn bitmap(rows: usize, passes: impl Fn(usize) -> bool) -> Vec<u8> {
    let mut bits = vec![0; rows.div_ceil(8)];
    (0..rows)
        .filter(|&row| passes(row))
        .for_each(|row| bits[row / 8] |= 1 << (row % 8));
    bits
}

pub fn request(metric: Metric, k: usize, recall: f64, algorithm: Algorithm) -> Request {
    Request {
        search: Search::nearest(metric, k),
        recall,
        algorithm,
    }
}

impl Indexed {
    pub fn new(job: &Job, source: Arc<dyn Source>, metric: Metric, algorithm: Algorithm) -> Self {
        Self {
            segment: Segment::build(job, Arc::clone(&source), metric, algorithm).unwrap(),
            source,
        }
    }

    pub fn search(
        &self,
        job: &Job,
        queries: &Rows<'_>,
        request: &Request,
        filter: Option<&[u8]>,
    ) -> Found {
        search(
            job,
            &[Part {
                segment: &self.segment,
                filter,
            }],
            queries,
            request,
            None,
        )
        .unwrap()
    }

    /// Checks all that holds at any recall, on up to 600 queries, and returns the true neighbours that were found and all of them.
    fn count(
        &self,
        found: &Found,
        queries: &Rows<'_>,
        search: &Search,
        filter: Option<&[u8]>,
    ) -> [usize; 2] {
        let (rows, metric) = (Rows::new(self.source.vectors()), search.metric);
        let passes = |&row: &usize| filter.is_none_or(|bits| bits[row / 8] >> (row % 8) & 1 == 1);
        let floor = match metric {
            Metric::L2 | Metric::SquaredL2 => 0.0,
            Metric::Hellinger | Metric::JensenShannon => 1e-7,
            _ => 1e-12,
        };
        let is_close =
            |a: f64, b: f64| a == b || (a - b).abs() <= 1e-11 * a.abs().max(b.abs()) + floor;
        let one = |query: usize| {
            let distance = |row| metric.distance(queries.row(query), rows.row(row)).unwrap();
            let mut all = Vec::from_iter(
                (0..rows.len())
                    .filter(passes)
                    .filter_map(distance)
                    .filter(|&distance| distance <= search.radius),
            );
            if all.len() > search.k {
                all.select_nth_unstable_by(search.k, f64::total_cmp);
                all.truncate(search.k);
            }
            let matches = Vec::from_iter(found.matches(query));
            assert_eq!(
                found.valid_queries[query],
                metric.is_valid(queries.row(query))
            );
            assert!(
                matches.len() == all.len() || search.radius.is_finite(),
                "{} matches of {} for {search:?}",
                matches.len(),
                all.len()
            );
            assert!(matches.is_sorted_by(|a, b| (a.distance, a.row) < (b.distance, b.row)));
            let is_true = |found: &Match| {
                passes(&found.row)
                    && found.distance <= search.radius
                    && is_close(found.distance, distance(found.row).unwrap())
            };
            assert!(matches.iter().all(is_true), "{search:?}: {matches:?}");
            let kth = all.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            [
                matches
                    .iter()
                    .filter(|found| found.distance <= kth || is_close(found.distance, kth))
                    .count(),
                all.len(),
            ]
        };
        assert_eq!(found.len(), queries.len());
        let checked = (0..queries.len())
            .into_par_iter()
            .step_by(queries.len().div_ceil(600));
        checked
            .map(one)
            .reduce(|| [0, 0], |a, b| [a[0] + b[0], a[1] + b[1]])
    }

    pub fn recall(
        &self,
        job: &Job,
        queries: &Rows<'_>,
        request: &Request,
        filter: Option<&[u8]>,
    ) -> (f64, Found) {
        let found = self.search(job, queries, request, filter);
        let [hits, total] = self.count(&found, queries, &request.search, filter);
        (
            if total == 0 {
                1.0
            } else {
                hits as f64 / total as f64
            },
            found,
        )
    }

    /// The recall of queries that are asked a few at a time.
    pub fn recall_of_few(
        &self,
        job: &Job,
        values: &[f64],
        request: &Request,
        filter: Option<&[u8]>,
    ) -> f64 {
        let dim = self.segment.info().dim.unwrap();
        let recalls = values
            .chunks(20 * dim)
            .map(|few| self.recall(job, &dense(few, dim), request, filter).0);
        recalls.sum::<f64>() / (values.len() / dim / 20) as f64
    }
}
