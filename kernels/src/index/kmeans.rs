//! The rules of k-means, which both devices follow.
//!
//! Lloyd's rounds run on a sample, in half precision, from the sample's first rows. To even out the
//! clusters, a starved centre is moved beside the centre of a crowded cluster, which the two then share.

use half::f16;

/// A cluster is starved or crowded at this share of the mean size.
pub(super) const STARVED: f32 = 0.35;
pub(super) const CROWDED: f32 = 1.5;
/// How far a moved centre lies from the crowded one, towards one of its rows.
pub(super) const NUDGE: f32 = 0.125;
/// The rows that are drawn in looking for a crowded cluster.
pub(super) const DRAWS: u32 = 16;
/// The last rounds move only centres that have no rows, so that the others settle.
const SETTLING_ROUNDS: u32 = 2;

/// What to cluster.
#[derive(Clone, Copy)]
pub(super) struct Kmeans<'a> {
    /// The valid rows.
    pub rows: &'a [u32],
    /// At most half the rows.
    pub clusters: usize,
    /// The rows at the first this many steps of their shuffle are not trained on. At most half.
    pub held_out: usize,
}

/// The centres, and for each of the rows its nearest centre and its squared distance from that.
pub(super) struct Trained {
    pub centres: Vec<f16>,
    pub homes: Vec<u32>,
    pub squares: Vec<f32>,
}

impl Kmeans<'_> {
    /// Up to `most` rows to train on, and at least one for each cluster.
    pub fn sample(&self, most: usize) -> Vec<u32> {
        let shuffle = crate::primitives::Shuffle::new(0..self.rows.len());
        let steps = (self.held_out..self.rows.len()).take(most.max(self.clusters));
        steps.map(|step| self.rows[shuffle.at(step)]).collect()
    }
}

pub(super) fn balances(round: u32, rounds: u32) -> bool {
    round + SETTLING_ROUNDS <= rounds
}

/// One of `rows` rows, as if at random.
pub(super) fn draw(centre: usize, round: u32, attempt: u32, rows: usize) -> usize {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let bits = ((centre as u64) << 32 | u64::from(round << 16 | attempt)).wrapping_mul(GOLDEN);
    ((bits ^ bits >> 32).wrapping_mul(GOLDEN) >> 32) as usize % rows
}
