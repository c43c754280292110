//! The links of each row: pruned nearest neighbours, links back along those, and a ring.
//!
//! A row's last link is to the next row of the layout. That ring makes every row reachable from every
//! other, whatever the data, so a list always fills and a list of all the rows is an exact search.

use std::slice;
use std::sync::Arc;

use rayon::prelude::*;

use super::prune::{NEIGHBORS, prune};
use crate::Result;
use crate::device::{Buffer, Job, Kept, Stream};
use crate::graph::{Graph, Report};
use crate::index::Index;
use crate::index::layout::{Layout, NONE};
use crate::neighbors::{Rows, Search};

/// A warp reads a row's links at once.
pub(crate) const DEGREE: usize = 32;
/// In a walk's list, a column shares a word with a flag.
pub(super) const MOST_COLUMNS: usize = 1 << 31;
/// The best of the pruned links are kept whatever links there are back.
const KEPT: usize = DEGREE / 2;
const REVERSE: usize = DEGREE - KEPT - 1;
/// The recall of the neighbours. More does not make a better graph.
const RECALL: f64 = 0.9;
/// Whether halves can tell neighbours apart is judged on this many rows, for this many neighbours.
const SAMPLE_ROWS: usize = 2048;
const SAMPLE_NEIGHBORS: usize = 10;
const MOST_BLURRED: f64 = 0.002;

pub(crate) struct Links {
    /// For each column, the columns that it links to. Spare places hold the column itself.
    pub columns: Vec<[u32; DEGREE]>,
    /// Whether half precision would lose the way, so that rows must be read as they were given.
    pub is_blurred: bool,
    on_device: Kept<Buffer<u32>>,
}

impl Links {
    pub fn build(job: &Job, index: &Index, rows: &Rows<'_>) -> Result<Self> {
        let layout = &index.layout.rows;
        // Nodes are the columns that are no padding, so that neighbours lie close in memory.
        let columns = (0..layout.len() as u32).filter(|&column| layout[column as usize] != NONE);
        let columns = Vec::from_iter(columns);
        let order = rows.origins(
            columns
                .iter()
                .map(|&column| layout[column as usize] as usize),
        );
        let (nearest, is_blurred) = nearest(job, index, &rows.clone().ordered(&order))?;
        let pruned = prune(job, &nearest)?;
        drop(nearest);
        let reverse = reverse(&pruned);
        job.check()?;

        let links = |column: usize| {
            let mut links = [column as u32; DEGREE];
            if let Ok(node) = columns.binary_search(&(column as u32)) {
                let back = reverse[node].iter().map(|&key| key as u32);
                let (kept, spare) = pruned[node].split_at(KEPT);
                let mut count = 0;
                let others = kept
                    .iter()
                    .copied()
                    .chain(back)
                    .chain(spare.iter().copied());
                for other in others.filter(|&other| other != NONE) {
                    if count < DEGREE - 1 && !links[..count].contains(&columns[other as usize]) {
                        links[count] = columns[other as usize];
                        count += 1;
                    }
                }
                links[DEGREE - 1] = columns[(node + 1) % columns.len()];
            }
            links
        };
        let links = (0..layout.len()).into_par_iter().map(links).collect();
        Ok(Self::new(links, is_blurred))
    }

    fn new(columns: Vec<[u32; DEGREE]>, is_blurred: bool) -> Self {
        Self {
            columns,
            is_blurred,
            on_device: Kept::default(),
        }
    }

    /// The rows that each of `rows` rows links to, which do not depend on the layout. An invalid row has none.
    pub fn by_row(&self, layout: &Layout, rows: usize) -> Vec<[u32; DEGREE]> {
        let links = |column: u32| match column {
            NONE => [NONE; DEGREE],
            _ => self.columns[column as usize].map(|other| layout.rows[other as usize]),
        };
        columns_of(layout, rows)
            .into_par_iter()
            .map(links)
            .collect()
    }

    /// Takes back what [`Self::by_row`] gave, unless a valid row links to one that is not.
    pub fn from_rows(layout: &Layout, by_row: &[[u32; DEGREE]], is_blurred: bool) -> Option<Self> {
        let columns = columns_of(layout, by_row.len());
        let links = |(column, &row): (usize, &u32)| match row {
            NONE => [column as u32; DEGREE],
            _ => by_row[row as usize].map(|other| *columns.get(other as usize).unwrap_or(&NONE)),
        };
        let links: Vec<_> = layout.rows.par_iter().enumerate().map(links).collect();
        let is_sound =
            links.len() < MOST_COLUMNS && links.par_iter().all(|links| !links.contains(&NONE));
        is_sound.then(|| Self::new(links, is_blurred))
    }

    /// The links on the GPU, where they stay between searches.
    pub fn on_device(&self, stream: &Stream) -> Result<Arc<Buffer<u32>>> {
        if let Some(links) = self.on_device.get() {
            return Ok(links);
        }
        let links = stream.upload(self.columns.as_flattened())?;
        stream.synchronize()?;
        let bytes = links.bytes();
        Ok(self.on_device.put(links, bytes, stream.job().budget()))
    }

    /// What is held on the host, and on the GPU.
    pub fn bytes(&self) -> (usize, usize) {
        (size_of_val(&self.columns[..]), self.on_device.bytes())
    }
}

/// The column of each of `rows` rows.
pub(super) fn columns_of(layout: &Layout, rows: usize) -> Vec<u32> {
    let mut columns = vec![NONE; rows];
    let filled = (0..).zip(&layout.rows).filter(|(_, row)| **row != NONE);
    filled.for_each(|(column, &row)| columns[row as usize] = column);
    columns
}

/// Each node's nearest others, and whether halves are too coarse for them.
fn nearest(job: &Job, index: &Index, nodes: &Rows<'_>) -> Result<(Vec<[u32; NEIGHBORS]>, bool)> {
    let search = Search::nearest(index.metric, NEIGHBORS);
    let graph = Graph {
        recall: RECALL,
        ..Graph::exact(search)
    };
    let (whole, step) = (0..nodes.len(), nodes.len().div_ceil(SAMPLE_ROWS));
    let mut nearest: Vec<_> = (whole.clone().into_par_iter())
        .map(|_| [NONE; NEIGHBORS])
        .collect();
    let (parts, mut blurred) = (slice::from_ref(&whole), 0);
    graph.build(job, nodes, parts, &mut Report::default(), &mut |lists| {
        let narrow = |index| {
            let (list, mut others) = (lists.get(index), [NONE; NEIGHBORS]);
            (others.iter_mut().zip(list.others)).for_each(|(to, found)| *to = found.row as u32);
            others
        };
        let narrowed: Vec<_> = (0..lists.len()).into_par_iter().map(narrow).collect();
        for (list, others) in lists.iter().zip(narrowed) {
            nearest[list.source] = others;
            if search.is_product() && list.source % step == 0 {
                let others = &list.others[..list.others.len().min(SAMPLE_NEIGHBORS)];
                blurred += usize::from(index.frame.blurs(
                    index.metric,
                    nodes.row(list.source),
                    others,
                ));
            }
        }
        Ok(())
    })?;
    Ok((
        nearest,
        blurred as f64 > MOST_BLURRED * (nodes.len() / step) as f64,
    ))
}

/// For each node, the nodes whose links rank it best, each below that rank.
fn reverse(pruned: &[[u32; DEGREE]]) -> Vec<[u64; REVERSE]> {
    let share = pruned.len().div_ceil(rayon::current_num_threads());
    let mut reverse: Vec<_> = pruned.par_iter().map(|_| [u64::MAX; REVERSE]).collect();
    // Every thread reads all the links, and keeps those to its own nodes.
    (reverse.par_chunks_mut(share).enumerate()).for_each(|(number, reverse)| {
        let (first, len) = ((number * share) as u32, reverse.len() as u32);
        for (source, links) in (0..).zip(pruned) {
            let is_own = |rank: usize| u32::from(links[rank].wrapping_sub(first) < len) << rank;
            let mut ranks = (0..DEGREE).map(is_own).fold(0, |ranks, bit| ranks | bit);
            while ranks != 0 {
                let rank = ranks.trailing_zeros();
                let keys = &mut reverse[(links[rank as usize] - first) as usize];
                let mut key = u64::from(rank) << 32 | source;
                if key < keys[REVERSE - 1] {
                    keys.iter_mut()
                        .for_each(|held| (*held, key) = (key.min(*held), key.max(*held)));
                }
                ranks &= ranks - 1;
            }
        }
    });
    reverse
}
