//! The order in which a scan reads rows: as columns of a product, in lists.

use std::ops::Range;

use crate::neighbors::pieces;
use crate::primitives::Shuffle;
use crate::primitives::product::TILE_COLUMNS;

/// The row of a column that is padding, and the home of a row that is invalid.
pub(super) const NONE: u32 = u32::MAX;
/// Lists start at multiples of this, which suits both devices.
pub(super) const ALIGNMENT: usize = 16;
/// The length of a list that is no cluster.
pub(super) const RUN: usize = 2 * TILE_COLUMNS;

pub(super) struct Layout {
    /// The first column of each list, and then the end.
    pub starts: Vec<u32>,
    /// The row of each column.
    pub rows: Vec<u32>,
}

impl Layout {
    /// A list for each of `count` homes, with its rows in order.
    pub fn of_homes(homes: &[u32], count: usize) -> Self {
        let mut starts = vec![0u32];
        for size in sizes(homes, count) {
            starts.push(starts[starts.len() - 1] + size.next_multiple_of(ALIGNMENT as u32));
        }
        let (mut rows, mut next) = (vec![NONE; starts[count] as usize], starts.clone());
        for (row, &home) in (0..).zip(homes).filter(|(_, home)| **home != NONE) {
            rows[next[home as usize] as usize] = row;
            next[home as usize] += 1;
        }
        Self { starts, rows }
    }

    /// Lists that are each an even sample of `rows`.
    pub fn shuffled(rows: &[u32]) -> Self {
        let shuffle = Shuffle::new(0..rows.len());
        let mut rows = Vec::from_iter((0..rows.len()).map(|step| rows[shuffle.at(step)]));
        rows.resize(rows.len().next_multiple_of(ALIGNMENT), NONE);
        Self {
            starts: runs(rows.len()),
            rows,
        }
    }

    pub fn lists(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn columns(&self, list: usize) -> Range<usize> {
        self.starts[list] as usize..self.starts[list + 1] as usize
    }

    /// The columns of the longest list.
    pub fn width(&self) -> usize {
        (0..self.lists())
            .map(|list| self.columns(list).len())
            .max()
            .unwrap_or(0)
    }
}

/// The starts of lists of [`RUN`] columns, and then the end.
pub(super) fn runs(columns: usize) -> Vec<u32> {
    let starts = pieces(0..columns, RUN).map(|run| run.start);
    starts.chain([columns]).map(|start| start as u32).collect()
}

/// How many rows each of `count` homes has.
pub(super) fn sizes(homes: &[u32], count: usize) -> Vec<u32> {
    let mut sizes = vec![0; count];
    (homes.iter().filter(|&&home| home != NONE)).for_each(|&home| sizes[home as usize] += 1);
    sizes
}
