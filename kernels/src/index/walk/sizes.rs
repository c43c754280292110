//! How long a list must be for a recall, as the rows themselves showed.

use crate::index::calibration::LADDER;

/// The size of the first list that is tried. Each next one is half or a third as long again.
const LEAST_SIZE: usize = 16;
/// Sizes up to 8,192.
pub(super) const MOST_STEPS: usize = 19;

/// A list's size, and the recall expected of it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Size {
    pub columns: usize,
    pub recall: f64,
}

pub(crate) struct Sizes {
    /// For each step of size, the recall at each k of [`LADDER`]: zero if k was not tried.
    pub recalls: Vec<[f32; LADDER.len()]>,
}

impl Sizes {
    pub fn at(step: usize) -> usize {
        (LEAST_SIZE + step % 2 * LEAST_SIZE / 2) << (step / 2)
    }

    /// Checks what was stored.
    pub fn new(recalls: Vec<[f32; LADDER.len()]>) -> Option<Self> {
        let are_shares = (recalls.as_flattened().iter()).all(|recall| (0.0..=1.0).contains(recall));
        (are_shares && (1..=MOST_STEPS).contains(&recalls.len())).then_some(Self { recalls })
    }

    /// Past the last k that was tried the size grows in proportion to k, which is more than it needs.
    /// It is `None` if no size reached the recall.
    pub fn for_recall(&self, k: usize, recall: f64) -> Option<Size> {
        let tried = self
            .recalls
            .last()?
            .iter()
            .rposition(|&recall| recall > 0.0)?;
        let rung = LADDER.partition_point(|&rung| rung < k).min(tried);
        // About two standard errors, at the usual recalls.
        let aim = recall + (1.0 - recall) * 0.1 * (1.0 + 2.0 / k as f64);
        let found = |step: usize| f64::from(self.recalls[step][rung]);
        let step = (0..self.recalls.len()).find(|&step| found(step) >= aim)?;
        // What is missed falls roughly as a power of the size.
        let (below, lacking) = (step.saturating_sub(1), |recall: f64| (1.0001 - recall).ln());
        let (columns, recall) = match found(below) {
            low if low > 0.0 && below < step => {
                let share = (lacking(aim) - lacking(low)) / (lacking(found(step)) - lacking(low));
                (
                    Self::at(below) as f64
                        * (Self::at(step) as f64 / Self::at(below) as f64).powf(share),
                    aim,
                )
            }
            _ => (Self::at(step) as f64, found(step)),
        };
        Some(Size {
            columns: (columns * (k as f64 / LADDER[rung] as f64).max(1.0)).ceil() as usize,
            recall,
        })
    }
}
