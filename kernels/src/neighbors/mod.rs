//! Exact nearest neighbours.
//!
//! A fast, inexact product of the queries and the base finds candidates: the rows whose score
//! passes a threshold that a proven rounding bound has widened. Double-precision distances then
//! decide among those. Small jobs skip the first step.

pub(crate) mod best;
pub(crate) mod bound;
mod cpu;
mod exact;
pub(crate) mod gpu;
mod rows;
pub(crate) mod sieve;

use std::ops::Range;

pub(crate) use bound::Frame;
pub(crate) use cpu::multiply;
pub(crate) use exact::Batch;
pub use exact::Searcher;
pub(crate) use gpu::{Mirror, Placed, programs};
pub use rows::Rows;

use crate::distance::Metric;
use crate::primitives::product::Product;

/// What to find for each query.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Search {
    pub metric: Metric,
    /// The most matches for a query: at least 1, and `usize::MAX` for no limit.
    pub k: usize,
    /// The greatest distance of a match; infinity for no limit.
    pub radius: f64,
    pub precision: Precision,
    pub product: Product,
}

impl Search {
    /// The `k` nearest rows, at any distance.
    pub fn nearest(metric: Metric, k: usize) -> Self {
        Self {
            metric,
            k,
            radius: f64::INFINITY,
            precision: Precision::Auto,
            product: Product::Native,
        }
    }

    /// Whether a matrix product can find the metric's candidates.
    pub fn is_product(&self) -> bool {
        self.metric.is_product()
    }
}

/// The arithmetic that finds candidates. It changes the speed, never the answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Precision {
    /// The fastest for the job's size, which for a small job is to measure every pair.
    #[default]
    Auto,
    /// Tensor cores, however small the job. The CPU, and metrics that are no products, use `Single`.
    Half,
    /// Single precision, however small the job.
    Single,
}

/// Queries that search the same rows of the base.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Group {
    pub queries: Range<usize>,
    pub rows: Range<usize>,
}

impl Group {
    fn pairs(&self) -> usize {
        self.queries.len() * self.rows.len()
    }
}

/// A row of the base and its distance from a query.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Match {
    pub distance: f64,
    pub row: usize,
}

/// The answers to a run of queries.
#[derive(Debug)]
pub struct Neighbors<'a> {
    pub queries: Range<usize>,
    /// Each query's matches, nearest first. Of two at one distance, the lower row comes first.
    pub matches: Vec<Vec<Match>>,
    /// Whether each query is a valid vector.
    pub valid_queries: Vec<bool>,
    /// The rows of the base that are not valid vectors, in order.
    pub invalid_rows: &'a [usize],
}

/// The part of `range` that lies in `within`.
fn overlap(range: &Range<usize>, within: &Range<usize>) -> Range<usize> {
    let clamp = |index: usize| index.clamp(within.start, within.end);
    clamp(range.start)..clamp(range.end)
}

/// Cuts `range` into pieces of `len`; the last may be shorter.
pub(crate) fn pieces(
    range: Range<usize>,
    len: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range
        .step_by(len)
        .map(move |start| start..end.min(start.saturating_add(len)))
}
