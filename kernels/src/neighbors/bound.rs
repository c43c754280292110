//! Why a search that multiplies rounded rows is exact. `gpu/bound.cuh` has the same formulas.
//!
//! # The frame
//! A row's image y (see [`Embedding`]; under `dot`, the row itself) becomes z = (y − centre)·scale,
//! and is then rounded to ẑ, with ‖z − ẑ‖ ≤ u‖ẑ‖ + a. Here u is the format's unit roundoff, and a
//! covers underflow and the noise of the double-precision distance itself. A row too large for the
//! format is an *outlier*: it is a candidate for every query, and no evidence about the others.
//!
//! # Metrics that are Euclidean distances of images
//! Write D = ‖z_q − z_b‖, D̂ = ‖q̂ − b̂‖ and N = ‖q̂‖. As ‖b̂‖ ≤ N + D̂, the triangle inequality gives
//!
//! ```text
//! |D − D̂| ≤ u(N + ‖b̂‖) + 2a ≤ uD̂ + E,   where E = 2uN + 2a.                          (1)
//! ```
//!
//! The *score* t is q̂·b̂ − ‖b̂‖²/2 as computed, which without rounding is (N² − D̂²)/2. With γ the
//! relative error of a sum of d products, t and N²/2 are together off by at most γ(N² + ‖b̂‖²)/2,
//! and ‖b̂‖² ≤ 2N² + 2D̂², so
//!
//! ```text
//! |D̂² − (N² − 2t)| ≤ γ(3N² + 2D̂²).                                                    (2)
//! ```
//!
//! Neither names the row's norm, so one huge row does not loosen the bound for the rest. Solved one
//! way they give [`Bound::reach`], the greatest D of a row that scored t; solved the other,
//! [`Bound::floor`], the least score of a row within D. If k rows scored t or more, the k nearest
//! lie within reach(t), and so all score at least floor(reach(t)). That is the threshold.
//!
//! # The inner product
//! Queries are scaled but not centred, which adds a constant to each query's products. With a
//! query's largest value scaled to [`QUERY_SIZE`], so that a is negligible beside N,
//!
//! ```text
//! |z_q·z_b − computed q̂·b̂| ≤ N·slack,   where slack = (2u + γ)‖b̂‖ + 2a.               (3)
//! ```
//!
//! The score is q̂·b̂ + N·slack, which is at least the true product and at most 2N·slack above it.
//! The threshold is the k-th largest of score − 2N·slack.
//!
//! # The sum's error
//! Products of halves are exact in single precision. A tensor core aligns a few of them and the
//! running sum to the largest exponent, and truncates, so each loses under 2⁻²³ of Σ|q̂ᵢb̂ᵢ|; the
//! result is then truncated once more. That is under 2⁻²² a term. The tests of the tile product
//! check this on the card they run on.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use half::f16;

use super::{Match, Rows};
use crate::distance::{Embedding, Metric};
use crate::vectors::Values;

/// Longer rows are measured directly: γ would no longer be small.
pub(crate) const MOST_DIM: usize = 1 << 17;
/// Under `dot`, the size of each query's largest value.
pub(crate) const QUERY_SIZE: f64 = 16384.0;
/// The size of a typical row's largest value. Half precision reaches 2,047 times as far, and its
/// normal numbers 524,288 times as near.
const ROW_SIZE: f64 = 32.0;
/// The median of this many rows is off by about a fifth of their spread, which adds 5% to N².
const SAMPLE: usize = 33;

/// Where a run of rows is centred, and how it is scaled. Any choice is correct; medians keep the
/// norms of most rows small whatever the others hold.
pub(crate) struct Frame {
    embedding: Option<Embedding>,
    pub centre: Vec<f64>,
    pub scale: f64,
}

impl Frame {
    pub fn new(metric: Metric, centre: Vec<f64>, scale: f64) -> Self {
        Self {
            embedding: metric.embedding(),
            centre,
            scale,
        }
    }

    pub fn fit(metric: Metric, rows: &Rows<'_>, range: Range<usize>, dim: usize) -> Self {
        let mut frame = Self::new(metric, vec![0.0; dim], 1.0);
        let spread = crate::primitives::Shuffle::new(range.clone());
        let sample = (0..range.len()).map(|step| rows.row(spread.at(step)));
        let sample = sample.filter(|row| row.len() == dim && metric.is_valid(*row));
        let image = |row| {
            let mut image = vec![0.0; dim];
            frame.embed(row, &mut image);
            image
        };
        let sample: Vec<_> = sample.take(SAMPLE).map(image).collect();
        let mut values = Vec::new();
        for (index, centre) in frame.centre.iter_mut().enumerate() {
            values.clear();
            values.extend(sample.iter().map(|image| image[index]));
            *centre = median(&mut values).unwrap_or(0.0);
        }
        let size = |image: &Vec<f64>| largest(image.iter().zip(&frame.centre).map(|(y, c)| y - c));
        values = sample.iter().map(size).filter(|&size| size > 0.0).collect();
        frame.scale =
            median(&mut values).map_or(1.0, |size| (ROW_SIZE / size).clamp(1e-300, 1e300));
        frame
    }

    /// Moves the centre to the origin, keeping rows as small as they were.
    pub fn uncentre(&mut self) {
        self.scale = ROW_SIZE / (ROW_SIZE / self.scale + largest(self.centre.iter().copied()));
        self.centre.fill(0.0);
    }

    /// Whether halves are too coarse to choose a row's `nearest` others. Rounding moves a row by up to 2⁻¹¹
    /// of its norm. At `MOST_NORM` times the last one's distance, that swaps about 3% of them.
    pub fn blurs(&self, metric: Metric, row: Values<'_>, nearest: &[Match]) -> bool {
        const MOST_NORM: f64 = 64.0;
        let (Some(first), Some(last)) = (nearest.first(), nearest.last()) else {
            return false;
        };
        let mut image = vec![0.0; row.len()];
        self.embed(row, &mut image);
        let values = image.iter().zip(&self.centre);
        let squares = values.map(|(value, centre)| ((value - centre) * self.scale).powi(2));
        let norm = squares.sum::<f64>().sqrt();
        let reach = match metric {
            // A product's error is relative to both norms, and what matters is the spread of the list.
            Metric::Dot => (last.distance - first.distance) * self.scale * self.scale / norm,
            _ => self.reach(last.distance),
        };
        norm > f16::MAX.to_f64() || (reach > 0.0 && norm > MOST_NORM * reach)
    }

    /// Writes the image of a valid row.
    pub fn embed(&self, row: Values<'_>, image: &mut [f64]) {
        match self.embedding {
            Some(embedding) => embedding.apply(row, image),
            None => row.write_f64(image),
        }
    }

    /// The D of a row at this distance. Under `dot`, the distance as it is.
    pub fn reach(&self, distance: f64) -> f64 {
        let distance_or_zero = distance.max(0.0);
        match self.embedding {
            None => distance,
            // Squaring could underflow.
            Some(Embedding::Euclidean) => distance_or_zero * self.scale,
            Some(other) => {
                (other.squared(distance_or_zero) + f64::MIN_POSITIVE).sqrt() * self.scale
            }
        }
    }

    /// How far, in this frame, rounding in double precision can move a distance.
    fn noise(&self) -> f64 {
        let dim = self.centre.len() as f64;
        let relative = 4.0 * (dim + 8.0) * f64::EPSILON;
        self.scale
            * match self.embedding {
                None => relative * dim.sqrt() * largest(self.centre.iter().copied()),
                Some(Embedding::Euclidean | Embedding::SquaredEuclidean) => 0.0,
                // These formulas cancel, so their error is absolute, and it is an error of D².
                Some(_) => relative.sqrt(),
            }
    }
}

pub(crate) fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.map(f64::abs).fold(0.0, f64::max)
}

fn median(values: &mut [f64]) -> Option<f64> {
    (!values.is_empty()).then(|| {
        *values
            .select_nth_unstable_by(values.len() / 2, f64::total_cmp)
            .1
    })
}

/// The constants u, a and γ. Each has 1% or more to spare, for the second-order terms and for the
/// rounding of the formulas themselves.
#[repr(C)]
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
pub(crate) struct Bound {
    relative: f64,
    absolute: f64,
    sum: f64,
}

impl Bound {
    /// For halves on tensor cores, even if those were to read subnormal numbers as zero.
    pub fn half(frame: &Frame) -> Self {
        Self::new(frame, -11, -14, -22)
    }

    /// For single precision, summed in any order.
    pub fn single(frame: &Frame) -> Self {
        Self::new(frame, -24, -60, -23)
    }

    /// Takes the exponents of u, of the underflow of one value, and of the error of one term.
    fn new(frame: &Frame, roundoff: i32, underflow: i32, term: i32) -> Self {
        let dim = frame.centre.len() as f64;
        Self {
            relative: 1.02 * 2f64.powi(roundoff),
            absolute: dim.sqrt() * 2f64.powi(underflow) + frame.noise(),
            sum: 1.125 * (dim + 16.0) * 2f64.powi(term),
        }
    }

    /// The greatest D of a row with this score.
    pub fn reach(&self, norm: f64, score: f64) -> f64 {
        let squared = (norm * norm * (1.0 + 3.0 * self.sum) - 2.0 * score) / (1.0 - 2.0 * self.sum);
        (1.0 + self.relative) * squared.max(0.0).sqrt() + self.drift(norm)
    }

    /// The least score of a row within `reach`.
    pub fn floor(&self, norm: f64, reach: f64) -> f64 {
        let rounded = (reach + self.drift(norm)) / (1.0 - self.relative);
        0.5 * (norm * norm * (1.0 - 3.0 * self.sum) - rounded * rounded * (1.0 + 2.0 * self.sum))
    }

    /// The slack of (3).
    pub fn slack(&self, norm: f64) -> f64 {
        (2.0 * self.relative + self.sum) * norm + 2.0 * self.absolute
    }

    /// What a row adds to its products, given its squared norm unless it is an outlier. Under `dot` this
    /// is multiplied by the query's norm.
    pub fn bias(&self, is_dot: bool, squared: Option<f32>) -> f32 {
        match squared {
            None => f32::INFINITY,
            Some(squared) if is_dot => self.slack(f64::from(squared).sqrt()) as f32,
            Some(squared) => -0.5 * squared,
        }
    }

    /// The E of (1).
    fn drift(&self, norm: f64) -> f64 {
        2.0 * (self.relative * norm + self.absolute)
    }
}
