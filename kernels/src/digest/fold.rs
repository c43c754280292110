//! A digest into a larger one, whose knots all stay.
//!
//! A merge cuts anew, so it adds error to every row and must be rare: hence levels. A fold counts
//! the new rows at the old knots. The old rows lose nothing, and the new ones only what a straight
//! line across a gap misses. That is measured, and where it is too much the gap takes the new
//! digest's knots. While the distribution holds still few gaps do, so the sum stops growing.

use std::f64::consts::PI;

use super::knots::{Knot, spread};
use super::merge::sum_at;
use super::{Digest, Spec};

/// The level whose digests are folded into one. Those below have too few rows in a gap to lie near a line.
pub(super) const LEVEL: u8 = 1;
/// The rank bound holds from this fraction on, so the allowance need not shrink further.
const TAIL: f64 = 0.001;

/// The sum of both digests.
pub(super) fn fold(spec: &Spec, old: &Digest, new: &Digest) -> Digest {
    let centroids = old.centroids.max(new.centroids);
    let (old_rows, new_rows) = (old.count(), new.count());
    // So few knots may be all the distinct values, which are kept whatever their counts.
    let is_exact = old.len() <= centroids as usize;
    let allowance = |rank| cell(rank, new_rows, TAIL, centroids * spec.fold_fineness());
    let widest = |rank| cell(rank, old_rows, 0.0, centroids * spec.fineness(LEVEL));

    let mut keys = Vec::with_capacity(old.len());
    let (mut low, mut first) = (None::<Knot>, 0);
    for high in old.knots() {
        let count_from = |start, is_before: &dyn Fn(usize) -> bool| {
            (start..new.len()).take_while(|&at| is_before(at)).count()
        };
        let inside = first..first + count_from(first, &|at| new.key(at) < high.key);
        let is_smooth = |low: Knot| {
            let start = new.rows_upto(low.key, inside.start);
            let end = match inside.end < new.len() && new.key(inside.end) == high.key {
                true => new.knot(inside.end).below,
                false => new.rows_upto(high.key, inside.end),
            };
            inside.clone().map(|at| new.knot(at)).all(|knot| {
                let fraction = new.domain.fraction(low.key, high.key, knot.key);
                let line = start + spread(end - start, fraction);
                let miss = line.abs_diff(knot.below).max(line.abs_diff(knot.upto));
                miss as f64 <= allowance(knot.below)
            })
        };
        // Splitting wide gaps too keeps the far tails as fine as a cut would.
        let is_narrow = |low: Knot| (high.below - low.upto) as f64 <= 2.0 * widest(low.upto);
        if !inside.is_empty()
            && (is_exact || !low.is_some_and(|low| is_narrow(low) && is_smooth(low)))
        {
            keys.extend(inside.clone().map(|at| new.key(at)));
        }
        keys.push(high.key);
        first = inside.end + count_from(inside.end, &|at| new.key(at) == high.key);
        low = Some(high);
    }
    keys.extend((first..new.len()).map(|at| new.key(at)));
    Digest {
        level: LEVEL,
        ..sum_at(keys, &[old, new], centroids, spec.wants_centres())
    }
}

/// The rows in one cell of the arcsine scale, at a rank that is held `tail` away from either end.
fn cell(rank: u64, rows: u64, tail: f64, resolution: u32) -> f64 {
    let p = (rank as f64 / rows as f64).clamp(tail, 1.0 - tail);
    let angle = PI / f64::from(resolution);
    rows as f64 * angle * ((p * (1.0 - p)).sqrt()).max(angle / 4.0)
}
