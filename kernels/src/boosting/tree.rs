//! A tree as it grows: fixed-point sums, and splits as sets of bins. `tree.cuh` has the same layouts.

use std::ops::{Add, AddAssign, Sub};

use bytemuck::{Pod, Zeroable};

use super::Options;

/// A gradient or a hessian in fixed point is below 2^19, so 2,048 of them add less than 2^30.
const BITS: u64 = 19;
/// The CPU's sums have room for gradients as large as an `i32`.
const FINE_BITS: u64 = 31;

#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub(super) struct Sums {
    pub count: i64,
    pub gradient: i64,
    pub hessian: i64,
}

impl Add for Sums {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            gradient: self.gradient + other.gradient,
            hessian: self.hessian + other.hessian,
        }
    }
}

impl AddAssign for Sums {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Sums {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            count: self.count - other.count,
            gradient: self.gradient - other.gradient,
            hessian: self.hessian - other.hessian,
        }
    }
}

/// What one unit of gradient and of hessian is worth in one tree: powers of two.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Units {
    pub gradient: f64,
    pub hessian: f64,
    most_gradient: f64,
}

impl Units {
    /// The units in which the largest gradient and hessian take all their bits.
    pub(super) fn new(largest: [f32; 2], is_fine: bool) -> Self {
        let unit = |largest: f32, bits: u64| {
            f64::from_bits((u64::from(largest.to_bits() >> 23) + 1023 - 127 - (bits - 1)) << 52)
        };
        let bits = if is_fine { FINE_BITS } else { BITS };
        Self {
            gradient: unit(largest[0], bits),
            hessian: unit(largest[1], BITS),
            most_gradient: most(bits),
        }
    }

    /// Every row has at least one unit of hessian, so no sum of them is zero.
    #[inline(always)]
    pub(super) fn quantise(self, [gradient, hessian]: [f32; 2]) -> [i32; 2] {
        const ROUNDER: f64 = (3u64 << 51) as f64;
        let round =
            |units: f64, least, most| (units.max(least).min(most) + ROUNDER).to_bits() as i32;
        let limit = self.most_gradient;
        [
            round(f64::from(gradient) * (1.0 / self.gradient), -limit, limit),
            round(f64::from(hessian) * (1.0 / self.hessian), 1.0, most(BITS)),
        ]
    }
}

const fn most(bits: u64) -> f64 {
    ((1u64 << bits) - 1) as f64
}

/// The options that splits obey.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Limits {
    pub least_rows: i64,
    pub least_hessian: f64,
    pub lambda: f64,
    pub learning_rate: f64,
}

impl Limits {
    pub(super) fn new(options: &Options) -> Self {
        Self {
            least_rows: options.min_data_in_leaf.max(1) as i64,
            least_hessian: options.min_sum_hessian_in_leaf,
            lambda: options.lambda_l2,
            learning_rate: options.learning_rate,
        }
    }
}

/// A set of the 256 bins.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub(super) struct BinSet(pub [u32; 8]);

impl BinSet {
    #[inline(always)]
    pub(super) fn contains(&self, bin: u8) -> bool {
        self.0[usize::from(bin / 32)] >> (bin % 32) & 1 == 1
    }
}

impl FromIterator<usize> for BinSet {
    fn from_iter<I: IntoIterator<Item = usize>>(bins: I) -> Self {
        let mut set = Self::default();
        bins.into_iter()
            .for_each(|bin| set.0[bin / 32] |= 1 << (bin % 32));
        set
    }
}

/// Nodes are numbered level by level, and a node's children are neighbours.
#[repr(C)]
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
pub(super) struct Node {
    pub feature: u32,
    /// The left child, or 0 for a leaf.
    pub left: u32,
    pub left_bins: BinSet,
    pub gain: f64,
    /// What it would add to a score as a leaf.
    pub value: f64,
    /// Its sum of hessians.
    pub weight: f64,
    pub count: i64,
}

impl Node {
    pub(super) fn leaf(sums: Sums, units: Units, limits: &Limits) -> Self {
        let weight = sums.hessian as f64 * units.hessian;
        // Subtracting from zero avoids -0.
        let value = 0.0
            - limits.learning_rate
                * (sums.gradient as f64 * units.gradient / (weight + limits.lambda));
        Self {
            value,
            weight,
            count: sums.count,
            ..Self::zeroed()
        }
    }
}
