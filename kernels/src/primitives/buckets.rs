//! Bringing the rows of each group together on the CPU, in two steps.
//!
//! A piece of rows is put in order of bucket, a range of groups, while it is still in the cache.
//! Later each bucket is gathered from all the pieces and put in order of group.

use std::ops::Range;

use super::distribute::{scatter, tally};
use super::rows::{Layout, with_row_words};

/// More than this many places to write to would thrash the first-level cache.
pub const MOST_BUCKETS: usize = 512;
/// The groups whose ids differ only in the bits that a piece keeps.
const SPAN: usize = 1 << u16::BITS;

/// Rows in host memory, and the group of each. With no ids, all are in group 0.
#[derive(Default)]
pub struct LooseRows {
    pub rows: Vec<u64>,
    pub ids: Vec<u32>,
}

/// Rows in order of bucket. Within a bucket they keep their order.
pub struct HostPiece {
    rows: Vec<u64>,
    /// The low bits of each row's group, whose bucket gives the rest. Empty if each bucket is one group.
    ids: Vec<u16>,
    /// A group's bucket is its id shifted right by this.
    shift: u32,
    offsets: Vec<usize>,
}

/// How far ids are shifted to give buckets, when there are so many groups.
pub fn bucket_shift(groups: usize) -> u32 {
    (groups.div_ceil(MOST_BUCKETS).next_power_of_two().ilog2()).min(u16::BITS)
}

/// Where each range starts if they are laid end to end, and then where the last ends.
pub fn offsets_of(sizes: &[usize]) -> Vec<usize> {
    let ends = sizes.iter().scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

impl LooseRows {
    pub fn heap_bytes(&self) -> usize {
        self.rows.capacity() * 8 + self.ids.capacity() * 4
    }

    /// Moves the rows into a piece. Every id must be below `groups`.
    pub fn drain_into_piece(&mut self, layout: Layout, groups: usize) -> HostPiece {
        let shift = bucket_shift(groups);
        if self.ids.is_empty() {
            let offsets = vec![0, self.rows.len() / layout.words()];
            return HostPiece {
                rows: std::mem::take(&mut self.rows),
                ids: vec![],
                shift: 0,
                offsets,
            };
        }
        let bucket = |id: u32| (id >> shift) as usize;
        let mut sizes = vec![0; groups.div_ceil(1 << shift)];
        tally(&self.ids, bucket, &mut sizes);
        let offsets = offsets_of(&sizes);
        let (mut cursors, mut rows) = (offsets.clone(), vec![0; self.rows.len()]);
        let mut ids = vec![0; if shift > 0 { self.ids.len() } else { 0 }];
        with_row_words!(layout, W => {
            let (from, to) = (self.rows.as_chunks::<W>().0, rows.as_chunks_mut().0);
            match shift {
                0 => scatter(&self.ids, from, |id| id as usize, &mut cursors, |at: usize, _, row| to[at] = row),
                _ => scatter(&self.ids, from, bucket, &mut cursors, |at: usize, id, row| (to[at], ids[at]) = (row, id as u16)),
            }
        });
        self.rows.clear();
        self.ids.clear();
        HostPiece {
            rows,
            ids,
            shift,
            offsets,
        }
    }
}

impl HostPiece {
    pub fn words(&self) -> &[u64] {
        &self.rows
    }

    pub fn heap_bytes(&self) -> usize {
        (self.rows.capacity() + self.offsets.capacity()) * 8 + self.ids.capacity() * 2
    }

    /// The group of each row.
    pub fn ids(&self) -> Vec<u32> {
        let mut ids = Vec::with_capacity(self.offsets[self.offsets.len() - 1]);
        for (bucket, ends) in self.offsets.windows(2).enumerate() {
            let high = ((bucket << self.shift) / SPAN * SPAN) as u32;
            match self.shift {
                0 => ids.resize(ends[1], bucket as u32),
                _ => ids.extend(
                    self.ids[ends[0]..ends[1]]
                        .iter()
                        .map(|&low| high | u32::from(low)),
                ),
            }
        }
        ids
    }

    /// The rows of a range of groups, which must be a bucket of this piece or of a coarser one.
    fn rows_of(&self, groups: &Range<usize>) -> Range<usize> {
        let offset = |group: usize| {
            self.offsets[group.div_ceil(1 << self.shift).min(self.offsets.len() - 1)]
        };
        offset(groups.start)..offset(groups.end)
    }

    /// Each of the `groups` with its rows, when each bucket is one group.
    fn whole_groups(&self, groups: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let present = groups.start..groups.end.min(self.offsets.len() - 1);
        present.map(|group| (group, self.offsets[group]..self.offsets[group + 1]))
    }
}

/// The rows of each group of a bucket, or of all groups.
pub fn count(pieces: &[HostPiece], groups: &Range<usize>) -> Vec<usize> {
    let mut sizes = vec![0; groups.len()];
    for piece in pieces {
        match piece.shift {
            0 => piece
                .whole_groups(groups)
                .for_each(|(group, rows)| sizes[group - groups.start] += rows.len()),
            _ => {
                for (first, sizes) in groups.clone().step_by(SPAN).zip(sizes.chunks_mut(SPAN)) {
                    let ids = &piece.ids[piece.rows_of(&(first..first + sizes.len()))];
                    tally(ids, |low| usize::from(low) - first % SPAN, sizes);
                }
            }
        }
    }
    sizes
}

/// Calls `visit(group, parts)` for each group of a bucket that has rows, in order. `spare` is working space.
pub fn for_each_group<E>(
    layout: Layout,
    pieces: &[HostPiece],
    groups: &Range<usize>,
    spare: &mut Vec<u64>,
    mut visit: impl FnMut(usize, &[&[u64]]) -> Result<(), E>,
) -> Result<(), E> {
    let words = |rows: Range<usize>| rows.start * layout.words()..rows.end * layout.words();
    if groups.len() == 1 && pieces.iter().all(|piece| piece.shift == 0) {
        let parts = pieces
            .iter()
            .map(|piece| &piece.rows[words(piece.rows_of(groups))]);
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        return if parts.is_empty() {
            Ok(())
        } else {
            visit(groups.start, &parts)
        };
    }
    let offsets = offsets_of(&count(pieces, groups));
    let mut cursors = offsets.clone();
    spare.resize(spare.len().max(offsets[groups.len()] * layout.words()), 0);
    for piece in pieces {
        if piece.shift == 0 {
            for (group, rows) in piece.whole_groups(groups) {
                let cursor = &mut cursors[group - groups.start];
                spare[words(*cursor..*cursor + rows.len())]
                    .copy_from_slice(&piece.rows[words(rows.clone())]);
                *cursor += rows.len();
            }
            continue;
        }
        let (rows, group) = (piece.rows_of(groups), |low| {
            usize::from(low) - groups.start % SPAN
        });
        with_row_words!(layout, W => {
            let (from, to) = (&piece.rows.as_chunks::<W>().0[rows.clone()], spare.as_chunks_mut().0);
            scatter(&piece.ids[rows], from, group, &mut cursors, |at: usize, _, row| to[at] = row);
        });
    }
    let mut filled = groups
        .clone()
        .zip(offsets.windows(2))
        .filter(|(_, ends)| ends[0] < ends[1]);
    filled.try_for_each(|(group, ends)| visit(group, &[&spare[words(ends[0]..ends[1])]]))
}

/// Writes each key less `start` if that is below `len`, and otherwise `len`. Says whether all are below.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub fn offsets_within<T: Copy + Into<i64>>(
    keys: &[T],
    start: i64,
    len: u32,
    ids: &mut [u32],
) -> bool {
    let mut largest = 0;
    for (ids, keys) in ids.chunks_mut(256).zip(keys.chunks(256)) {
        keys.iter()
            .step_by(64 / size_of::<T>())
            .for_each(super::prefetch_next_page);
        for (id, &key) in ids.iter_mut().zip(keys) {
            *id = (key.into().wrapping_sub(start) as u64).min(len.into()) as u32;
            largest = largest.max(*id);
        }
    }
    largest < len
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// Each row holds its own group. Groups appear as pieces are made, so the pieces' buckets differ.
    #[test]
    fn rows_keep_their_groups() {
        let (mut rng, mut pieces) = (StdRng::seed_from_u64(1), Vec::new());
        for groups in [300, 5000, 200_000, 40_000_000] {
            let ids = Vec::from_iter((0..500).map(|_| rng.random_range(0..groups as u32)));
            let rows = ids.iter().map(|&id| id.into()).collect();
            let piece = LooseRows { rows, ids }.drain_into_piece(Layout::KEY, groups);
            assert!((piece.ids().into_iter().map(u64::from)).eq(piece.words().iter().copied()));
            pieces.push(piece);
            let (counts, width, mut seen) =
                (count(&pieces, &(0..groups)), 1 << bucket_shift(groups), 0);
            for first in (0..groups).step_by(width) {
                let visit = |group: usize, parts: &[&[u64]]| {
                    seen += counts[group];
                    (parts.concat() == vec![group as u64; counts[group]])
                        .then_some(())
                        .ok_or(group)
                };
                let bucket = first..groups.min(first + width);
                for_each_group(Layout::KEY, &pieces, &bucket, &mut Vec::new(), visit).unwrap();
            }
            assert_eq!(seen, 500 * pieces.len());
        }
    }
}
