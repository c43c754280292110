//! Metrics that are Euclidean distance in disguise, and so can be computed by a matrix product.

use super::pair::magnitude;
use super::simd::sum;
use crate::vectors::Values;

/// A map of vectors under which a metric is an increasing function of the squared Euclidean
/// distance. The images may be shifted by any one vector, which keeps their norms small.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Embedding {
    /// The vector itself, for `l2`.
    Euclidean,
    /// The vector itself, for `squared_l2`.
    SquaredEuclidean,
    /// The vector scaled to length 1, for `cosine`.
    Unit,
    /// The vector less its mean, scaled to length 1, for `correlation`.
    Standard,
    /// The square roots of the vector scaled to sum 1, for `hellinger`.
    Root,
}

impl Embedding {
    /// Writes the image of a valid `row` to `out`, which has the same length.
    pub fn apply(self, row: Values<'_>, out: &mut [f64]) {
        row.write_f64(out);
        if !matches!(self, Embedding::Euclidean | Embedding::SquaredEuclidean) {
            normalise(self, out);
        }
    }

    /// The metric's distance between two vectors whose images are `squared` apart.
    #[inline]
    pub fn distance(self, squared: f64) -> f64 {
        match self {
            Embedding::Euclidean => squared.sqrt(),
            Embedding::SquaredEuclidean => squared,
            Embedding::Unit | Embedding::Standard => 0.5 * squared,
            Embedding::Root => (0.5 * squared).sqrt(),
        }
    }

    /// The inverse of [`Embedding::distance`], for a `distance` of 0 or more.
    #[inline]
    pub fn squared(self, distance: f64) -> f64 {
        match self {
            Embedding::Euclidean => distance * distance,
            Embedding::SquaredEuclidean => distance,
            Embedding::Unit | Embedding::Standard => 2.0 * distance,
            Embedding::Root => 2.0 * distance * distance,
        }
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn normalise(embedding: Embedding, row: &mut [f64]) {
    #[inline(always)]
    fn update(row: &mut [f64], map: impl Fn(f64) -> f64) {
        row.iter_mut().for_each(|value| *value = map(*value));
    }
    let scale = 1.0 / magnitude(row);
    update(row, |value| value * scale);
    match embedding {
        Embedding::Root => update(row, f64::sqrt),
        Embedding::Standard => {
            let first = row[0];
            let mean = sum(row, row, |value, _| value - first) / row.len() as f64;
            update(row, |value| value - first - mean);
        }
        _ => {}
    }
    let scale = 1.0 / sum(row, row, |value, _| value * value).sqrt();
    update(row, |value| value * scale);
}
