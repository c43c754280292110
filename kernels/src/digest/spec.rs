//! What is to be computed, and the resolutions that follow from it.

use std::ops::RangeInclusive;

use super::Domain;
use crate::primitives::rows::Layout;
use crate::{Error, Result};

pub const CENTROIDS: RangeInclusive<u32> = 10..=10_000;
pub const DEFAULT_CENTROIDS: u32 = 500;

#[derive(Debug, Clone, PartialEq)]
pub struct Spec {
    pub domain: Domain,
    /// Whether each row comes with a repeat count.
    pub weighted: bool,
    /// Within [`CENTROIDS`].
    pub centroids: u32,
    pub output: Output,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Output {
    /// The value at each of these fractions, which lie in [0, 1].
    Percentiles(Vec<f64>),
    Digest,
}

impl Spec {
    pub(super) fn layout(&self) -> Layout {
        Layout::new(self.domain.words(), usize::from(self.weighted))
    }

    pub fn fractions(&self) -> &[f64] {
        match &self.output {
            Output::Percentiles(fractions) => fractions,
            Output::Digest => &[],
        }
    }

    /// The words of one group's percentiles.
    pub(super) fn answer_words(&self) -> usize {
        self.fractions().len() * self.domain.words()
    }

    /// Whether digests record where the rows between knots lie, which percentiles do not need.
    pub(super) fn wants_centres(&self) -> bool {
        self.output == Output::Digest
    }

    /// How many times finer than C the digests of a level are cut. Level 0 is cut from rows.
    ///
    /// The errors add up to about 1.2, the fold included, and 1/32 for each further level when
    /// percentiles are read off directly. A digest that is handed out spends 1 on its last cut, so its levels are finer.
    pub(super) fn fineness(&self, level: u8) -> u32 {
        let by_level = match self.output {
            Output::Percentiles(_) => [2, 4, 8, 16, 32],
            Output::Digest => [8, 8, 16, 32, 64],
        };
        by_level[usize::from(level).min(by_level.len() - 1)]
    }

    /// A fold may move a rank by a cell this many times finer than C's. Near the ends of the scale
    /// that can count twice.
    pub(super) fn fold_fineness(&self) -> u32 {
        match self.output {
            Output::Percentiles(_) => 8,
            Output::Digest => 32,
        }
    }

    /// The first level that is eight times finer than C.
    pub(super) fn early_level(&self) -> u8 {
        (0..u8::MAX)
            .find(|&level| self.fineness(level) >= 8)
            .unwrap_or(0)
    }

    pub(super) fn resolution(&self, level: u8) -> u32 {
        self.centroids * self.fineness(level)
    }
}

/// Adds to a count of rows, which must fit a signed 64-bit integer.
pub(super) fn add_weight(total: u64, weight: u64) -> Result<u64> {
    let sum = total
        .checked_add(weight)
        .filter(|&sum| sum <= i64::MAX as u64);
    sum.ok_or_else(|| Error::Invalid(format!("the weights add up to more than {}", i64::MAX)))
}
