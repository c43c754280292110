//! Reading percentiles, ranks and means from digests.

use super::Digest;
use super::domain::{Domain, Key, lerp};
use super::knots::partition_point;

/// Where a percentile lies among `count` sorted rows, as NumPy's `linear` method has it.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub low: u64,
    pub high: u64,
    /// How far it is from row `low` to row `high`.
    pub part: f64,
}

impl Position {
    pub(super) fn new(fraction: f64, count: u64) -> Self {
        let last = count - 1;
        let place = fraction * last as f64;
        let low = if fraction == 1.0 {
            last
        } else {
            (place as u64).min(last)
        };
        let part = place - place.floor();
        let high = (low + u64::from(part > 0.0)).min(last);
        Self { low, high, part }
    }
}

/// Appends the value at each fraction of `count` rows, given the key of the row of any rank.
pub(super) fn write_percentiles(
    domain: Domain,
    fractions: &[f64],
    count: u64,
    key_at: impl Fn(u64) -> Key,
    values: &mut Vec<u64>,
) {
    for &fraction in fractions {
        let at = Position::new(fraction, count);
        let low = key_at(at.low);
        let high = if at.high == at.low {
            low
        } else {
            key_at(at.high)
        };
        domain.decode(domain.interpolate(low, high, at.part), values);
    }
}

/// Appends the percentiles of all the digests' rows together. There must be at least one digest.
pub(super) fn write_percentiles_of_sum(
    digests: &[&Digest],
    fractions: &[f64],
    values: &mut Vec<u64>,
) {
    let count = digests.iter().map(|digest| digest.count()).sum();
    let key_at = |rank| key_of_sum(digests, rank);
    write_percentiles(digests[0].domain, fractions, count, key_at, values);
}

/// The least key that more than `rank` rows do not exceed, by bisection. The counts are integers,
/// so the order of the digests cannot matter.
fn key_of_sum(digests: &[&Digest], rank: u64) -> Key {
    if let [digest] = digests {
        return digest.key_at(rank);
    }
    let (mut low, mut high) = (Key::MAX, Key::MIN);
    for digest in digests {
        low = low.min(digest.key(0));
        high = high.max(digest.key(digest.len() - 1));
    }
    // The knots of each digest that may still lie on either side of the answer.
    let mut open: Vec<_> = digests.iter().map(|digest| 0..digest.len()).collect();
    let mut passed = vec![0; digests.len()];
    while low < high {
        let middle = low + ((high - low) >> 1u32);
        let mut rows = 0;
        for ((digest, open), passed) in digests.iter().zip(&open).zip(&mut passed) {
            *passed = partition_point(open.clone(), |index| digest.key(index) <= middle);
            rows += digest.rows_upto(middle, *passed);
        }
        let bounds = open.iter_mut().zip(&passed);
        if rows > rank {
            high = middle;
            bounds.for_each(|(open, &passed)| open.end = passed);
        } else {
            low = middle + 1;
            bounds.for_each(|(open, &passed)| open.start = passed);
        }
    }
    low
}

impl Digest {
    /// The key of the row with this many before it.
    pub(super) fn key_at(&self, rank: u64) -> Key {
        let index = partition_point(0..self.len(), |index| self.knot(index).upto <= rank);
        let next = self.knot(index);
        if next.below <= rank {
            return next.key;
        }
        let last = self.knot(index - 1);
        let part = (rank - last.upto + 1) as f64 / (next.below - last.upto + 1) as f64;
        match [last.key, next.key].map(|key| self.domain.to_f64(key).is_finite()) {
            [true, true] => self.domain.interpolate(last.key, next.key, part),
            [true, false] => last.key,
            [false, _] => next.key,
        }
    }

    /// Appends the value at each fraction, which must lie in [0, 1].
    pub fn write_percentiles(&self, fractions: &[f64], values: &mut Vec<u64>) {
        write_percentiles_of_sum(&[self], fractions, values);
    }

    /// The share of the rows that do not exceed `value`.
    pub fn rank(&self, value: &[u64]) -> f64 {
        let key = self.domain.key(value);
        let knots = partition_point(0..self.len(), |index| self.key(index) <= key);
        self.rows_upto(key, knots) as f64 / self.count() as f64
    }

    /// The mean of the rows between two fractions, with `0 <= low < high <= 1`. A row that a
    /// fraction cuts counts in part.
    pub fn trimmed_mean(&self, low: f64, high: f64) -> f64 {
        let count = self.count() as f64;
        let (low, high) = (low * count, high * count);
        let value = |index| self.domain.to_f64(self.key(index));
        // The part of the rows `start..end` that is kept.
        let kept = |start: u64, end: u64| {
            let (from, to) = (low.max(start as f64), high.min(end as f64));
            (from < to).then_some((from, to))
        };
        // A running mean neither overflows nor strays from a constant value.
        let (mut mean, mut rows) = (0.0, 0.0);
        let mut add = |value: f64, weight: f64| {
            rows += weight;
            let share = weight / rows;
            mean = match value >= mean {
                _ if share == 1.0 => value,
                true => lerp(mean, value, share),
                false => -lerp(-mean, -value, share),
            };
        };
        for (index, knot) in self.knots().enumerate() {
            if let Some((from, to)) = kept(knot.below, knot.upto) {
                add(value(index), to - from);
            }
            let gap = self.gap(index);
            if let Some((from, to)) = kept(knot.upto, knot.upto + gap) {
                // The steepest line through the gap's centre that stays inside the gap.
                let offset = (from.midpoint(to) - knot.upto as f64) / gap as f64 - 0.5;
                let at = knot.centre + 2.0 * offset * knot.centre.min(1.0 - knot.centre);
                let (start, end) = (value(index), value(index + 1));
                let inside = match (start.is_finite(), end.is_finite()) {
                    (true, true) => lerp(start, end, at),
                    (true, false) => start,
                    (false, _) => end,
                };
                add(inside, to - from);
            }
        }
        if rows > 0.0 {
            return mean;
        }
        // The fractions are too close to tell apart.
        let rank = (low as u64).min(self.count() - 1);
        self.domain.to_f64(self.key_at(rank))
    }
}
