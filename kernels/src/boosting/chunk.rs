//! A run of rows on the CPU: their bins, their place in the tree, and their histograms.

use std::ops::Range;

use super::bins::{LANES, bins_of};
use super::train::Problem;
use super::tree::{BinSet, Node, Units};
use crate::primitives::buckets::offsets_of;
use crate::primitives::distribute::{scatter, tally};
use crate::primitives::prefetch;

/// A histogram task counts its rows in this many low bits of a word, below a sum.
pub(super) const COUNT_BITS: u32 = 21;
/// Rows are fetched this far ahead of their use.
const LOOKAHEAD: usize = 32;
const STAGED: usize = 1 << 10;

#[derive(Default)]
pub(super) struct Chunk {
    pub rows: usize,
    /// For each block of features, the bins of each row.
    bins: Vec<RowBins>,
    /// The same bins, feature by feature. Routing reads only the features that a level splits on.
    columns: Vec<u8>,
    pub labels: Vec<f64>,
    pub weights: Vec<f64>,
    pub scores: Vec<f64>,
    pub slopes: Vec<[f32; 2]>,
    /// Each row's gradient and hessian in the current tree's units.
    entries: Vec<[i32; 2]>,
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
struct Entry {
    row: u32,
    slopes: [i32; 2],
}

impl Chunk {
    pub(super) fn new(problem: &Problem, cuts: &[[f64; 256]], range: Range<usize>) -> Self {
        const SIDE_BY_SIDE: usize = 8;
        const TILE: usize = 64 * SIDE_BY_SIDE;
        let rows = range.len();
        let mut bins = vec![RowBins::default(); problem.feature_blocks() * rows];
        let (mut columns, mut values) = (vec![0; cuts.len() * rows], [0.0; TILE]);
        for start in (0..rows).step_by(TILE) {
            let len = TILE.min(rows - start);
            for (feature, cuts) in cuts.iter().enumerate() {
                problem
                    .values
                    .read(feature, range.start + start, &mut values[..len]);
                let column = &mut columns[feature * rows + start..][..len];
                let groups = values.as_chunks::<SIDE_BY_SIDE>().0;
                for (to, values) in column.chunks_mut(SIDE_BY_SIDE).zip(groups) {
                    to.copy_from_slice(&bins_of(cuts, values)[..to.len()]);
                }
                let to = bins[feature / LANES * rows + start..].iter_mut();
                (to.zip(column)).for_each(|(row, bin)| row.0[feature % LANES] = *bin);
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
            columns,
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
        self.entries.resize(self.rows, [0; 2]);
        let slopes = &self.slopes[class * self.rows..][..self.rows];
        quantise(units, slopes, &mut self.entries);
        self.nodes.fill(0);
        self.offsets = vec![0, self.rows];
    }

    /// The rows of a pair's smaller node, or none at the root, which has them all.
    fn list(&self, pair: usize) -> Option<&[Entry]> {
        (self.offsets.len() > 2).then(|| &self.listed[self.offsets[pair]..self.offsets[pair + 1]])
    }

    /// Moves each row down one node, and lists the rows of `pairs` smaller nodes.
    pub(super) fn route(&mut self, forks: &[Fork], pairs: usize, picked: &mut Vec<[u32; 2]>) {
        picked.resize(self.rows, [0; 2]);
        let count = pick(forks, &self.columns, pairs as u32, &mut self.nodes, picked);
        let (picked, list) = (&picked[..count], |[list, _]: [u32; 2]| list as usize);
        // An unused last list tells this level from the root's.
        let mut sizes = vec![0; pairs + 1];
        tally(picked, list, &mut sizes);
        self.offsets = offsets_of(&sizes);
        self.listed
            .resize(self.listed.len().max(count), Entry::default());
        let (listed, entries) = (&mut self.listed[..], &self.entries[..]);
        let put = |place: usize, _, [_, row]: [u32; 2]| {
            let slopes = entries[row as usize];
            listed[place] = Entry { row, slopes };
        };
        scatter(picked, picked, list, &mut self.offsets.clone(), put);
    }

    /// Moves each row to its leaf, and adds that to its score.
    pub(super) fn finish_tree(&mut self, class: usize, forks: &[Fork], nodes: &[Node]) {
        let (rows, columns) = (self.rows, &self.columns[..]);
        let scores = self.scores[class * rows..].iter_mut().zip(&self.nodes);
        for (row, (score, &node)) in scores.enumerate() {
            let [leaf, _] = forks[node as usize].take(columns, rows, row);
            *score += nodes[leaf as usize].value;
        }
    }
}

/// What routing needs of a node, in one cache line.
#[repr(align(64))]
pub(super) struct Fork {
    feature: usize,
    left_bins: BinSet,
    /// Right, then left: the next node, and its list. A leaf leads to itself.
    ways: [[u32; 2]; 2],
}

impl Fork {
    /// The fork of each node, given the list that a node's rows go in.
    pub(super) fn all(nodes: &[Node], list: impl Fn(usize) -> u32) -> Vec<Self> {
        let fork = |(id, node): (usize, &Node)| Self {
            feature: node.feature as usize,
            left_bins: node.left_bins,
            ways: match node.left {
                0 => [id as u32; 2],
                left => [left + 1, left],
            }
            .map(|next| [next, list(next as usize)]),
        };
        nodes.iter().enumerate().map(fork).collect()
    }

    /// This has no branch, as either way is as likely.
    #[inline(always)]
    fn take(&self, columns: &[u8], rows: usize, row: usize) -> [u32; 2] {
        let bin = columns[self.feature * rows + row];
        self.ways[usize::from(self.left_bins.contains(bin))]
    }
}

/// Moves each row down one node. Writes the list and number of those that have a list, and counts them.
#[multiversion::multiversion(targets("x86_64+avx2+bmi2"))]
fn pick(
    forks: &[Fork],
    columns: &[u8],
    lists: u32,
    nodes: &mut [u32],
    picked: &mut [[u32; 2]],
) -> usize {
    let (rows, mut count, mut found) = (nodes.len(), 0, [0; 64]);
    // Through a mask, so that no store's address waits for a load (see `distribute`).
    for (first, nodes) in (0..).step_by(64).zip(nodes.chunks_mut(64)) {
        let mut mask = 0u64;
        for (index, (node, list)) in nodes.iter_mut().zip(&mut found).enumerate() {
            [*node, *list] = forks[*node as usize].take(columns, rows, first + index);
            mask |= u64::from(*list < lists) << index;
        }
        while mask != 0 {
            let index = mask.trailing_zeros() as usize;
            picked[count] = [found[index % 64], (first + index) as u32];
            (count, mask) = (count + 1, mask & (mask - 1));
        }
    }
    count
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn quantise(units: Units, slopes: &[[f32; 2]], entries: &mut [[i32; 2]]) {
    for (entry, &slopes) in entries.iter_mut().zip(slopes) {
        *entry = units.quantise(slopes);
    }
}

/// Sums a pair's listed rows into a cell for each bin of `lanes` features. The count lies below
/// the hessian, and the gradient has a second word. With one word, the gradient takes the hessian's place.
#[multiversion::multiversion(targets("x86_64+avx2+bmi2"))]
pub(super) fn accumulate<const WORDS: usize>(
    chunks: &[Chunk],
    pair: usize,
    block: usize,
    lanes: usize,
) -> Vec<Cells<WORDS>> {
    let mut cells = vec![[[0; WORDS]; _]; lanes.next_multiple_of(4)];
    let mut stage = Stage {
        bins: [[0; _]; _],
        amounts: [[0; WORDS]; _],
    };
    let mut len = 0;
    for chunk in chunks {
        let bins = &chunk.bins[block * chunk.rows..][..chunk.rows];
        let list = chunk.list(pair);
        for index in 0..list.map_or(chunk.rows, <[Entry]>::len) {
            let (row, slopes) = match list {
                None => (index, chunk.entries[index]),
                Some(list) => {
                    let ahead = list.get(index + LOOKAHEAD).unwrap_or(&list[index]);
                    prefetch(bins.as_ptr().wrapping_add(ahead.row as usize));
                    (list[index].row as usize, list[index].slopes)
                }
            };
            stage.set(len, bins[row], slopes);
            len += 1;
            if len == STAGED {
                stage.add_to(&mut cells, std::mem::take(&mut len));
            }
        }
    }
    stage.add_to(&mut cells, len);
    cells.truncate(lanes);
    cells
}

/// One feature's cells. The padding keeps the same bin of different features out of one cache set.
type Cells<const WORDS: usize> = [[i64; WORDS]; 264];

/// Rows that wait to be added. All the features' cells would overflow the first-level cache, so
/// the rows are added to four features at a time.
struct Stage<const WORDS: usize> {
    bins: [[u32; STAGED + 16]; LANES / 4],
    amounts: [[i64; WORDS]; STAGED],
}

impl<const WORDS: usize> Stage<WORDS> {
    #[inline(always)]
    fn set(&mut self, index: usize, row: RowBins, slopes: [i32; 2]) {
        let index = index % STAGED;
        for (bins, four) in self.bins.iter_mut().zip(row.0.as_chunks::<4>().0) {
            bins[index] = u32::from_le_bytes(*four);
        }
        self.amounts[index] = [i64::from(slopes[0]); WORDS];
        self.amounts[index][0] = (i64::from(slopes[WORDS - 1]) << COUNT_BITS) + 1;
    }

    #[inline(always)]
    fn add_to(&mut self, cells: &mut [Cells<WORDS>], len: usize) {
        // Rows go in pairs, and one that adds nothing completes the last.
        let even = len.next_multiple_of(2);
        self.amounts[len..even].fill([0; WORDS]);
        for (cells, bins) in cells.as_chunks_mut::<4>().0.iter_mut().zip(&self.bins) {
            let amounts = self.amounts[..even].as_chunks::<2>().0;
            for (&amounts, bins) in amounts.iter().zip(bins.as_chunks::<2>().0) {
                let bins = u64::from(bins[0]) | u64::from(bins[1]) << 32;
                for byte in 0..8 {
                    let cell = &mut cells[byte % 4][(bins >> (8 * byte)) as usize % 256];
                    (0..WORDS).for_each(|word| cell[word] += amounts[byte / 4][word]);
                }
            }
        }
    }
}
