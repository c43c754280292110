//! The distances of many pairs, row by row: the work behind the scalar functions.

use std::time::Duration;

use super::{Metric, gpu};
use crate::Result;
use crate::device::{Job, Stream};
use crate::vectors::{Values, Vectors};

/// The rows of `left` against those of `right`. A side with one row is compared with every row of
/// the other; otherwise both have the same number.
#[derive(Clone, Copy, Debug)]
pub struct Pairs<'a> {
    pub left: Vectors<'a>,
    pub right: Vectors<'a>,
}

impl<'a> Pairs<'a> {
    fn len(&self) -> usize {
        if self.left.len() == 1 {
            self.right.len()
        } else {
            self.left.len()
        }
    }

    #[inline]
    fn get(&self, index: usize) -> (Values<'a>, Values<'a>) {
        let row = |side: &Vectors<'a>| side.row(if side.len() == 1 { 0 } else { index });
        (row(&self.left), row(&self.right))
    }

    /// The distance of each pair, with NaN where a vector is invalid.
    pub fn distances(self, job: &Job, metric: Metric) -> Result<Vec<f64>> {
        let mut lengths = (0..self.len())
            .map(|index| self.get(index))
            .map(|(a, b)| a.len().min(b.len()));
        let Some(dim) = lengths.find(|&dim| dim > 0 && metric.takes_dim(dim)) else {
            return self.on_cpu(metric);
        };
        job.run(
            self.saving(metric, dim),
            |stream| self.on_gpu(stream, metric, dim),
            || self.on_cpu(metric),
        )
    }

    /// A thread reads a row faster than it can send it, so only heavy arithmetic gains.
    fn saving(&self, _metric: Metric, _dim: usize) -> Duration {
        Duration::ZERO
    }

    fn on_cpu(self, metric: Metric) -> Result<Vec<f64>> {
        let mut distances = vec![0.0; self.len()];
        for (index, distance) in distances.iter_mut().enumerate() {
            let (a, b) = self.get(index);
            *distance = metric.distance(a, b)?.unwrap_or(f64::NAN);
        }
        Ok(distances)
    }

    /// The GPU takes the pairs of length `dim`. The CPU decides the others, and those that may be invalid.
    fn on_gpu(self, stream: &Stream, metric: Metric, dim: usize) -> Result<Vec<f64>> {
        let mut distances = vec![0.0; self.len()];
        gpu::paired::distances(stream, metric, self, dim, &mut distances)?;
        for (index, distance) in distances.iter_mut().enumerate() {
            let (a, b) = self.get(index);
            if a.len() != dim || b.len() != dim {
                *distance = metric.distance(a, b)?.unwrap_or(f64::NAN);
            } else if !(distance.is_finite() || metric.is_valid(a) && metric.is_valid(b)) {
                *distance = f64::NAN;
            }
        }
        Ok(distances)
    }
}
