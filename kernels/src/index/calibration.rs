//! How many lists a search must probe.
//!
//! A scan is exact within the lists that it probes. So it finds a true neighbour just if that one's
//! *rank*, the number of lists that the query probes before the neighbour's, is below the depth. The ranks
//! of one sample of true neighbours give the recall of every depth.

use std::ops::Range;

use rayon::prelude::*;

/// The values of k for which a segment stores the recall.
pub(super) const LADDER: [usize; 12] = [1, 2, 3, 5, 10, 20, 35, 60, 100, 200, 500, 1000];
/// The rows that stand in for queries. At k = 10 the standard error of a recall of 0.95 is then 0.002.
const MOST_SAMPLES: usize = 2048;
/// How far a batch may fall short of its recall, and how many standard errors must fit in that.
pub(super) const TOLERANCE: f64 = 0.01;
pub(super) const ERRORS: f64 = 2.5;

/// A number of lists to probe, and the recall expected of it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Depth {
    pub lists: usize,
    pub recall: f64,
}

/// What the rows themselves showed.
pub(super) struct Calibration {
    pub samples: usize,
    /// For the first few k of [`LADDER`], the recall at each depth from 1 to the number of lists.
    pub curves: Vec<Vec<f32>>,
}

/// How many of this many rows are sampled, and how many neighbours of each are found.
pub(super) fn sample_size(rows: usize) -> (usize, usize) {
    let most = (rows / 64).max(10);
    let k = LADDER.into_iter().rfind(|&k| k <= most).unwrap_or(1);
    (MOST_SAMPLES.min(rows / 4), k)
}

impl Calibration {
    /// From the ranks of each sample's `k` nearest rows, nearest first.
    pub fn new(ranks: &[Vec<u32>], k: usize, lists: usize) -> Self {
        let steps = LADDER.par_iter().filter(|&&step| step <= k);
        let curve = |&step: &usize| {
            let curve = curve(
                ranks.iter().flat_map(|ranks| ranks.iter().take(step)),
                lists,
            );
            curve.into_iter().map(|recall| recall as f32).collect()
        };
        Self {
            samples: ranks.len(),
            curves: steps.map(curve).collect(),
        }
    }

    /// Past the last stored k the depth grows in proportion to k, which is more than it needs.
    pub fn depth(&self, k: usize, recall: f64) -> Depth {
        let step = LADDER
            .partition_point(|&step| step < k)
            .min(self.curves.len() - 1);
        let curve = &self.curves[step];
        // About two standard errors, at the usual recalls.
        let doubt = 3.0 * (1.0 + 1.0 / k as f64) / (self.samples as f64).sqrt();
        let aim = recall + (1.0 - recall) * doubt.min(0.5);
        let lists = (1 + curve.partition_point(|&found| f64::from(found) < aim)).min(curve.len());
        let scaled = lists
            .saturating_mul(k.max(LADDER[step]))
            .div_ceil(LADDER[step]);
        match scaled < curve.len() && recall < 1.0 {
            true => Depth {
                lists: scaled,
                recall: curve[lists - 1].into(),
            },
            false => Depth {
                lists: curve.len(),
                recall: 1.0,
            },
        }
    }
}

/// Whether a sample that `reached` this recall lets the stored depth stand, which a far larger sample gave.
pub(super) fn confirms(reached: f64, recall: f64) -> bool {
    reached >= recall - (0.5 * TOLERANCE).min(0.3 * (1.0 - recall))
}

/// The depth that gives a batch its recall, from the ranks of a sample's true neighbours. `depths` run
/// from the least that is allowed to the number of lists.
pub(super) fn batch_depth(ranks: &[Vec<u32>], depths: Range<usize>, recall: f64) -> Depth {
    let (found, total) = (
        curve(ranks.iter().flatten(), depths.end),
        ranks.iter().map(Vec::len).sum::<usize>(),
    );
    let is_sure = |depth: usize| {
        let excess = |ranks: &Vec<u32>| {
            let within = ranks
                .iter()
                .filter(|&&rank| (rank as usize) < depth)
                .count();
            (within as f64 - found[depth - 1] * ranks.len() as f64).powi(2)
        };
        let error = ranks.iter().map(excess).sum::<f64>().sqrt() / total as f64;
        found[depth - 1] - ERRORS * error >= recall - TOLERANCE
    };
    let mut depth = (1 + found.partition_point(|&found| found < recall)).max(depths.start);
    while depth < depths.end && !is_sure(depth) {
        depth += depth.div_ceil(24);
    }
    let lists = depth.min(depths.end);
    Depth {
        lists,
        recall: found[lists - 1],
    }
}

/// The share of `ranks` below each depth from 1 to `lists`.
fn curve<'a>(ranks: impl Iterator<Item = &'a u32>, lists: usize) -> Vec<f64> {
    let mut counts = vec![0usize; lists];
    ranks.for_each(|&rank| counts[rank as usize] += 1);
    for depth in 1..lists {
        counts[depth] += counts[depth - 1];
    }
    // With no rank to go by, as when all rows are copies, only the last depth is sure.
    counts[lists - 1] = counts[lists - 1].max(1);
    let total = counts[lists - 1] as f64;
    counts.iter().map(|&count| count as f64 / total).collect()
}
