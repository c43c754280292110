//! The neighbours of a run of rows, left as their search wrote them.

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
        matches: Vec<Match>,
    },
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
