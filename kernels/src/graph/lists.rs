//! The neighbours of a run of rows, left as their search wrote them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Zeroable;
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::Result;
use crate::distance::Metric;
use crate::neighbors::{Match, Rows};

/// The neighbours of some rows, which come in no particular order.
#[derive(Debug)]
pub struct Lists {
    sources: Vec<u32>,
    matches: Matches,
    /// Each source's distance from itself, if it is to be its own neighbour.
    selves: Vec<f64>,
    /// Matches past this many are not shown.
    most: usize,
}

#[derive(Debug)]
pub(super) enum Matches {
    Ragged(Vec<Vec<Match>>),
    /// Each list starts at a multiple of `width`.
    Padded {
        width: usize,
        counts: Vec<u32>,
        matches: Room,
    },
}

/// Memory for the waves of one graph. Reusing it spares the faults of fresh pages, which take longer
/// than a GPU does to fill them.
#[derive(Debug, Clone, Default)]
pub(super) struct Rooms(Arc<Mutex<Vec<Vec<Match>>>>);

/// Goes back to its [`Rooms`] when it is dropped.
#[derive(Debug)]
pub(super) struct Room(Vec<Match>, Rooms);

impl Rooms {
    /// The matches are whatever an earlier wave left.
    pub fn take(&self, len: usize) -> Room {
        let spare = self.0.lock().pop();
        let mut matches = spare.unwrap_or_else(|| bytemuck::zeroed_vec(len));
        matches.resize(len, Match::zeroed());
        Room(matches, self.clone())
    }
}

impl Deref for Room {
    type Target = [Match];

    fn deref(&self) -> &[Match] {
        &self.0
    }
}

impl DerefMut for Room {
    fn deref_mut(&mut self) -> &mut [Match] {
        &mut self.0
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.1.0.lock().push(std::mem::take(&mut self.0));
    }
}

/// One row's neighbours.
#[derive(Debug, Clone, Copy)]
pub struct List<'a> {
    pub source: usize,
    /// The row itself, which ranks first.
    pub own: Option<Match>,
    /// Nearest first. Of two at one distance, the lower row comes first.
    pub others: &'a [Match],
}

impl List<'_> {
    /// The number of neighbours.
    pub fn degree(&self) -> usize {
        usize::from(self.own.is_some()) + self.others.len()
    }
}

impl Lists {
    pub(super) fn new(sources: Vec<u32>, matches: Matches) -> Self {
        Self {
            sources,
            matches,
            selves: Vec::new(),
            most: usize::MAX,
        }
    }

    pub fn len(&self) -> usize {
        self.sources.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub fn get(&self, index: usize) -> List<'_> {
        let others = match &self.matches {
            Matches::Ragged(lists) => &lists[index][..],
            Matches::Padded {
                width,
                counts,
                matches,
            } => &matches[index * width..][..counts[index] as usize],
        };
        let row = self.sources[index] as usize;
        List {
            source: row,
            own: (self.selves.get(index)).map(|&distance| Match { distance, row }),
            others: &others[..others.len().min(self.most)],
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = List<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Drops the lists of the other sources.
    pub(super) fn retain(&mut self, is_wanted: impl Fn(usize) -> bool) {
        let mut kept = 0;
        for index in 0..self.len() {
            if !is_wanted(self.sources[index] as usize) {
                continue;
            }
            self.sources[kept] = self.sources[index];
            match &mut self.matches {
                Matches::Ragged(lists) => lists.swap(kept, index),
                Matches::Padded {
                    width,
                    counts,
                    matches,
                } => {
                    counts[kept] = counts[index];
                    matches.copy_within(index * *width..(index + 1) * *width, kept * *width);
                }
            }
            kept += 1;
        }
        self.sources.truncate(kept);
    }

    /// Puts each row before at most `others` of its neighbours.
    pub(super) fn add_selves(
        &mut self,
        metric: Metric,
        rows: &Rows<'_>,
        others: usize,
    ) -> Result<()> {
        let own = |&source: &u32| {
            let row = rows.row(source as usize);
            Ok(metric.distance(row, row)?.unwrap_or(0.0))
        };
        self.selves = self.sources.par_iter().map(own).collect::<Result<_>>()?;
        self.most = others;
        Ok(())
    }
}
