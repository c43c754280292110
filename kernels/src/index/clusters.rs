//! The clusters of a segment's rows.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::kmeans::Trained;
use super::layout::{NONE, sizes};
use crate::distance::Metric;
use crate::primitives::product::TILE_COLUMNS;

/// A cluster's rows gain on its centre's product with a query by about this many standard deviations.
const DOT_DEVIATIONS: f64 = 2.5;

pub(super) struct Clusters {
    /// In the frame, end to end.
    pub centres: Vec<f16>,
    /// What each centre adds to its product with a query; under `dot`, for each unit of the query's norm.
    pub biases: Vec<f32>,
    /// The cluster of each row, or [`NONE`].
    pub homes: Vec<u32>,
}

/// The metric in whose embedding rows are clustered. For one that is no product it is only a likeness,
/// and calibration shows how good a one.
pub(super) fn image_metric(metric: Metric) -> Metric {
    match metric {
        Metric::Kl | Metric::JensenShannon => Metric::Hellinger,
        _ if metric.embedding().is_some() => metric,
        _ => Metric::L2,
    }
}

/// How many clusters suit this many rows. Choosing lists and scanning them then cost about the same.
pub(super) fn count_for(rows: usize) -> usize {
    (4 * rows.isqrt()).min(rows / 32)
}

impl Clusters {
    /// The clusters that k-means found for `valid`, among `rows` rows. Empty ones are dropped. Large ones are
    /// cut into several with one centre, as the longest list sets the room for every probe's scores.
    pub fn new(metric: Metric, dim: usize, trained: &Trained, valid: &[u32], rows: usize) -> Self {
        let count = trained.centres.len() / dim;
        let most = (2 * valid.len() / count).next_multiple_of(TILE_COLUMNS) as u32;
        let mut spreads = vec![0.0; count];
        for (&home, &square) in trained.homes.iter().zip(&trained.squares) {
            spreads[home as usize] += f64::from(square.max(0.0));
        }
        let mut clusters = Self {
            centres: Vec::new(),
            biases: Vec::new(),
            homes: vec![NONE; rows],
        };
        // For each cluster, its first list and the rows that it has been given.
        let mut filling = Vec::with_capacity(count);
        let each = trained
            .centres
            .chunks(dim)
            .zip(sizes(&trained.homes, count))
            .zip(spreads);
        for ((centre, size), spread) in each {
            let bias = match metric {
                Metric::Dot => DOT_DEVIATIONS * (spread / f64::from(size) / dim as f64).sqrt(),
                _ => {
                    -0.5 * centre
                        .to_f64_vec()
                        .iter()
                        .map(|value| value * value)
                        .sum::<f64>()
                }
            };
            filling.push((clusters.len() as u32, 0));
            for _ in 0..size.div_ceil(most) {
                clusters.centres.extend(centre);
                clusters.biases.push(bias as f32);
            }
        }
        for (&row, &home) in valid.iter().zip(&trained.homes) {
            let (first, given) = &mut filling[home as usize];
            clusters.homes[row as usize] = *first + *given / most;
            *given += 1;
        }
        clusters
    }

    pub fn len(&self) -> usize {
        self.biases.len()
    }
}
