//! A run of rows on the CPU: their bins, their place in the tree, and their histograms.

use std::ops::Range;

use super::bins::{LANES, bins_of};
use super::train::Problem;
use super::tree::{Node, Units};
use crate::primitives::buckets::offsets_of;
use crate::primitives::distribute::{scatter, tally};
use crate::primitives::prefetch;

/// A histogram task adds its gradients above this many bits of count, in one word.
pub(super) const COUNT_BITS: u32 = 21;
/// Rows are fetched this far ahead of their use.
const LOOKAHEAD: usize = 16;

#[derive(Default)]
pub(super) struct Chunk {
    pub rows: usize,
    /// For each block of features, the bins of each row.
    bins: Vec<RowBins>,
    pub labels: Vec<f64>,
    pub weights: Vec<f64>,
    pub scores: Vec<f64>,
    pub slopes: Vec<[f32; 2]>,
    /// Each row's gradient and hessian in the current tree's units.
    entries: Vec<Entry>,
    nodes: Vec<u32>,
    /// The rows of each pair's smaller node, end to end.
    listed: Vec<Entry>,
    pub offsets: Vec<usize>,
}

/// Aligned, so that fetching a row takes one cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct RowBins([u8; LANES]);

#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    row: u32,
    slopes: [i32; 2],
}

impl Chunk {
    pub(super) fn new(problem: &Problem, cuts: &[[f64; 256]], range: Range<usize>) -> Self {
        const SIDE_BY_SIDE: usize = 8;
        const TILE: usize = 64 * SIDE_BY_SIDE;
        let rows = range.len();
        let (mut bins, mut values) = (
            vec![RowBins::default(); problem.feature_blocks() * rows],
            [0.0; TILE],
        );
        for start in (0..rows).step_by(TILE) {
            let len = TILE.min(rows - start);
            for (feature, cuts) in cuts.iter().enumerate() {
                problem
                    .values
                    .read(feature, range.start + start, &mut values[..len]);
                let to = bins[feature / LANES * rows + start..][..len].chunks_mut(SIDE_BY_SIDE);
                for (to, values) in to.zip(values.as_chunks::<SIDE_BY_SIDE>().0) {
                    to.iter_mut()
                        .zip(bins_of(cuts, values))
                        .for_each(|(row, bin)| row.0[feature % LANES] = bin);
                }
            }
        }
        let target = |column: usize| {
            let mut values = vec![
                0.0;
                if column < problem.targets.columns() {
                    rows
                } else {
                    0
                }
            ];
            problem.targets.read(column, range.start, &mut values);
            values
        };
        Self {
            rows,
            bins,
            labels: target(0),
            weights: target(1),
            scores: problem
                .starts
                .iter()
                .flat_map(|&start| std::iter::repeat_n(start, rows))
                .collect(),
            slopes: vec![[0.0; 2]; problem.starts.len() * rows],
            nodes: vec![0; rows],
            ..Self::default()
        }
    }

    pub(super) fn start_tree(&mut self, class: usize, units: Units) {
        let entry = |(row, &slopes)| Entry {
            row,
            slopes: units.quantise(slopes),
        };
        self.entries.clear();
        self.entries.extend(
            (0..)
                .zip(&self.slopes[class * self.rows..][..self.rows])
                .map(entry),
        );
        self.nodes.fill(0);
        self.offsets = vec![0, self.rows];
    }

    /// The rows of a pair's smaller node.
    pub(super) fn list(&self, pair: usize) -> &[Entry] {
        match self.offsets.len() {
            2 => &self.entries,
            _ => &self.listed[self.offsets[pair]..self.offsets[pair + 1]],
        }
    }

    /// The node that a row goes on to. It has no branch, as either way is as likely.
    #[inline(always)]
    pub(super) fn step(&self, nodes: &[Node], row: usize) -> u32 {
        let (id, node) = (self.nodes[row], &nodes[self.nodes[row] as usize]);
        let feature = node.feature as usize;
        let bin = self.bins[feature / LANES * self.rows + row].0[feature % LANES];
        std::hint::select_unpredictable(
            node.left == 0,
            id,
            node.left + u32::from(!node.left_bins.contains(bin)),
        )
    }

    pub(super) fn route(
        &mut self,
        nodes: &[Node],
        lists: &[u32],
        pairs: usize,
        (ids, picked): &mut (Vec<u32>, Vec<Entry>),
    ) {
        ids.resize(self.rows, 0);
        picked.resize(self.rows, Entry::default());
        for row in 0..self.rows {
            self.nodes[row] = self.step(nodes, row);
        }
        let mut count = 0;
        for (&node, &entry) in self.nodes.iter().zip(&self.entries) {
            let list = lists[node as usize];
            (ids[count], picked[count]) = (list, entry);
            count += usize::from((list as usize) < pairs);
        }
        // An unused last list tells this level from the root's.
        let mut sizes = vec![0; pairs + 1];
        tally(&ids[..count], |id| id as usize, &mut sizes);
        self.offsets = offsets_of(&sizes);
        self.listed
            .resize(self.listed.len().max(count), Entry::default());
        let put = |place: usize, _, entry| self.listed[place] = entry;
        scatter(
            &ids[..count],
            &picked[..count],
            |id| id as usize,
            &mut self.offsets.clone(),
            put,
        );
    }
}

/// Sums a pair's listed rows into a cell for each bin of `lanes` features. A cell's first word
/// holds the gradient above the count. With one word, hessians are neither loaded nor added.
#[multiversion::multiversion(targets("x86_64+avx2+bmi2"))]
pub(super) fn accumulate<const WORDS: usize>(
    chunks: &[Chunk],
    pair: usize,
    block: usize,
    lanes: usize,
) -> Vec<[[i64; WORDS]; 264]> {
    // The padding keeps the same bin of different features out of one cache set.
    let mut cells = vec![[[0; WORDS]; 264]; lanes.next_multiple_of(4)];
    for chunk in chunks {
        let (list, bins) = (
            chunk.list(pair),
            &chunk.bins[block * chunk.rows..][..chunk.rows],
        );
        for (index, entry) in list.iter().enumerate() {
            prefetch(
                bins.as_ptr()
                    .wrapping_add(list.get(index + LOOKAHEAD).unwrap_or(entry).row as usize),
            );
            let row = bins[entry.row as usize].0;
            let mut amount = [i64::from(entry.slopes[1]); WORDS];
            amount[0] = (i64::from(entry.slopes[0]) << COUNT_BITS) + 1;
            for (cells, bins) in cells
                .as_chunks_mut::<4>()
                .0
                .iter_mut()
                .zip(row.as_chunks::<4>().0)
            {
                let bins = u32::from_le_bytes(*bins);
                for (lane, cells) in cells.iter_mut().enumerate() {
                    let cell = &mut cells[(bins >> (8 * lane)) as usize % 256];
                    (0..WORDS).for_each(|word| cell[word] += amount[word]);
                }
            }
        }
    }
    cells.truncate(lanes);
    cells
}
