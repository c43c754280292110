//! The best split of one feature's histogram, on the CPU. `grow.cu` makes the same choice.

use super::tree::{BinSet, Limits, Sums, Units};
use crate::device::Program;

/// Up to this many categories, a split sets one apart. With more, they are put in order of their
/// gradients, damped by `SMOOTHING`, and a split takes up to `MOST_LEFT` from either end.
const FEW_CATEGORIES: usize = 4;
const SMOOTHING: f64 = 10.0;
const MOST_LEFT: usize = 32;
/// Such splits can fit noise, so they are regularised more, and leave out rare categories.
const CATEGORY_LAMBDA: f64 = 10.0;
const RARE: i64 = 10;
/// A gain this small beside the node's own score is rounding.
const NOISE: f64 = 1e-12;

/// Gives `grow.cu` the constants above.
pub(super) fn with_constants(program: Program) -> Program {
    program
        .define("FEW_CATEGORIES", format_args!("{FEW_CATEGORIES}u"))
        .define("SMOOTHING", format_args!("{SMOOTHING:?}"))
        .define("MOST_LEFT", format_args!("{MOST_LEFT}u"))
        .define("CATEGORY_LAMBDA", format_args!("{CATEGORY_LAMBDA:?}"))
        .define("RARE", format_args!("{RARE}ll"))
        .define("NOISE", format_args!("{NOISE:?}"))
}

#[derive(Clone, Copy, Default)]
pub(super) struct Candidate {
    /// Zero if there is no split.
    pub gain: f64,
    pub left: Sums,
    pub left_bins: BinSet,
}

/// Judges the splits of one node.
pub(super) struct Judge<'a> {
    pub limits: &'a Limits,
    pub units: Units,
    pub total: Sums,
}

impl Judge<'_> {
    /// Of equal gains, the first in order of bin wins.
    pub(super) fn best(&self, histogram: &[Sums], is_categorical: bool) -> Candidate {
        match is_categorical {
            false => self.best_threshold(histogram),
            true if histogram.len() - 1 <= FEW_CATEGORIES => {
                let splits = (1..histogram.len()).map(|bin| (bin, histogram[bin]));
                self.choose(splits, 0.0, |bin, _| [bin].into_iter().collect())
            }
            true => self.best_subset(histogram),
        }
    }

    /// Missing values try each side. If there are none, they are sent to the larger.
    fn best_threshold(&self, histogram: &[Sums]) -> Candidate {
        let (missing, mut below) = (histogram[0], Sums::default());
        let filled = histogram
            .iter()
            .enumerate()
            .skip(1)
            .filter(|(_, sums)| sums.count > 0);
        let splits = filled.flat_map(|(bin, &sums)| {
            below += sums;
            [((bin, false), below), ((bin, true), below + missing)]
                .into_iter()
                .take(1 + usize::from(missing.count > 0))
        });
        self.choose(splits, 0.0, |(bin, with_missing), left| {
            let with_missing =
                with_missing || missing.count == 0 && 2 * left.count > self.total.count;
            (usize::from(!with_missing)..=bin).collect()
        })
    }

    fn best_subset(&self, histogram: &[Sums]) -> Candidate {
        let is_common = |&bin: &usize| histogram[bin].count >= RARE.min(self.limits.least_rows);
        let pull = |bin: usize| {
            let sums = histogram[bin];
            sums.gradient as f64 * self.units.gradient
                / (sums.hessian as f64 * self.units.hessian + SMOOTHING)
        };
        let mut order: Vec<(f64, usize)> = (1..histogram.len())
            .filter(is_common)
            .map(|bin| (pull(bin), bin))
            .collect();
        order.sort_by(|a, b| a.0.total_cmp(&b.0));
        let bin_at = |index: usize, from_end: bool| {
            order[if from_end {
                order.len() - 1 - index
            } else {
                index
            }]
            .1
        };
        let mut sums = [Sums::default(); 2];
        let ends = (0..MOST_LEFT.min(order.len().div_ceil(2)))
            .flat_map(|index| [(index, false), (index, true)]);
        let splits = ends.map(|(index, from_end)| {
            sums[usize::from(from_end)] += histogram[bin_at(index, from_end)];
            ((index, from_end), sums[usize::from(from_end)])
        });
        self.choose(splits, CATEGORY_LAMBDA, |(last, from_end), _| {
            (0..=last).map(|index| bin_at(index, from_end)).collect()
        })
    }

    fn choose<T>(
        &self,
        splits: impl Iterator<Item = (T, Sums)>,
        lambda: f64,
        bins: impl Fn(T, Sums) -> BinSet,
    ) -> Candidate {
        let unsplit = self.score(self.total, 0.0);
        let (mut best, mut best_gain) = (None, NOISE * unsplit);
        let is_large = |sums: Sums| {
            sums.count >= self.limits.least_rows
                && sums.hessian as f64 * self.units.hessian >= self.limits.least_hessian
        };
        splits
            .filter(|&(_, left)| is_large(left) && is_large(self.total - left))
            .for_each(|(split, left)| {
                let gain =
                    self.score(left, lambda) + self.score(self.total - left, lambda) - unsplit;
                if gain > best_gain {
                    (best, best_gain) = (Some((split, left)), gain);
                }
            });
        best.map_or_else(Candidate::default, |(split, left)| Candidate {
            gain: best_gain,
            left,
            left_bins: bins(split, left),
        })
    }

    fn score(&self, sums: Sums, lambda: f64) -> f64 {
        let gradient = sums.gradient as f64 * self.units.gradient;
        gradient * gradient
            / (sums.hessian as f64 * self.units.hessian + (self.limits.lambda + lambda))
    }
}
