//! Bringing the rows of each group together, on either device.

use bytemuck::{Pod, Zeroable};

use super::rows::{Layout, ROWS_HEADER, with_row_words};
use crate::device::{Buffer, DevicePtr, Launch, Program, Source, Stream};
use crate::{Error, Result};

static SOURCE: Source = Source {
    name: "group",
    code: include_str!("group.cu"),
    headers: &[ROWS_HEADER],
};

const THREADS: usize = 256;
const ITEMS: usize = 16;
/// Up to these numbers of groups, blocks count and claim places in shared memory.
const LOCAL_COUNTERS: usize = 12 << 10;
const LOCAL_CURSORS: usize = 2 << 10;
/// A counting block takes this many tiles, so that adding up its counters costs little.
const TILES_PER_COUNT: usize = 16;
const MOST_GRID_ROWS: usize = 65_535;

/// Rows in host memory, and the group of each. With no ids, all are in group 0.
#[derive(Default, Clone)]
pub struct HostPiece {
    pub rows: Vec<u64>,
    pub ids: Vec<u32>,
}

/// The rows and ids of part of a [`HostPiece`].
pub type HostSlice<'a> = (&'a [u64], &'a [u32]);

/// Rows on the device, and the group of each in `id_bytes` bytes. With none, all are in group 0.
pub struct DevicePiece {
    pub len: usize,
    pub rows: Buffer<u64>,
    pub ids: Buffer<u8>,
    pub id_bytes: usize,
}

impl HostPiece {
    pub fn as_slice(&self) -> HostSlice<'_> {
        (&self.rows, &self.ids)
    }

    pub fn heap_bytes(&self) -> usize {
        self.rows.capacity() * 8 + self.ids.capacity() * 4
    }

    pub fn upload(&self, stream: &Stream, layout: Layout) -> Result<DevicePiece> {
        Ok(DevicePiece {
            len: self.rows.len() / layout.words(),
            rows: stream.upload(&self.rows)?,
            ids: stream.upload(bytemuck::cast_slice(&self.ids))?,
            id_bytes: if self.ids.is_empty() { 0 } else { 4 },
        })
    }

    /// Reorders the rows into `count` buckets by `id >> shift`, and gives the buckets' offsets.
    pub fn into_buckets(self, layout: Layout, shift: u32, count: usize) -> (Self, Vec<usize>) {
        let bucket = |id: u32| (id >> shift) as usize;
        let mut sizes = vec![0; count];
        self.ids.iter().for_each(|&id| sizes[bucket(id)] += 1);
        let offsets = offsets_of(&sizes);
        let mut cursors = offsets.clone();
        let mut sorted = Self {
            rows: vec![0; self.rows.len()],
            ids: vec![0; self.ids.len()],
        };
        with_row_words!(layout, W => {
            let to = sorted.rows.as_chunks_mut::<W>().0;
            for (row, &id) in self.rows.as_chunks().0.iter().zip(&self.ids) {
                let cursor = &mut cursors[bucket(id)];
                (to[*cursor], sorted.ids[*cursor]) = (*row, id);
                *cursor += 1;
            }
        });
        (sorted, offsets)
    }
}

impl DevicePiece {
    pub fn download(&self) -> Result<HostPiece> {
        let stream = self.rows.stream();
        let bytes = self.ids.stream().download(&self.ids)?;
        let widen = |id: &[u8]| {
            id.iter()
                .rfold(0, |wide, &byte| wide << 8 | u32::from(byte))
        };
        Ok(HostPiece {
            rows: stream.download(&self.rows)?,
            ids: bytes.chunks(self.id_bytes.max(1)).map(widen).collect(),
        })
    }

    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        self.rows.move_to(stream)?;
        self.ids.move_to(stream)
    }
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
    for (id, &key) in ids.iter_mut().zip(keys) {
        *id = (key.into().wrapping_sub(start) as u64).min(len.into()) as u32;
        largest = largest.max(*id);
    }
    largest < len
}

/// Where each range starts if they are laid end to end, and then where the last ends.
pub fn offsets_of(sizes: &[usize]) -> Vec<usize> {
    let ends = sizes.iter().scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

/// The rows of each of `count` groups, numbered from `first`.
pub fn count_on_cpu(layout: Layout, slices: &[HostSlice], first: u32, count: usize) -> Vec<usize> {
    let mut sizes = vec![0; count];
    for (rows, ids) in slices {
        match count {
            1 => sizes[0] += rows.len() / layout.words(),
            _ => ids.iter().for_each(|id| sizes[(id - first) as usize] += 1),
        }
    }
    sizes
}

/// The rows in order of group. `offsets` says where each group goes, from group `first` on.
pub fn scatter_on_cpu(
    layout: Layout,
    slices: &[HostSlice],
    first: u32,
    offsets: &[usize],
) -> Vec<u64> {
    if offsets.len() == 2 {
        return slices
            .iter()
            .map(|slice| slice.0)
            .collect::<Vec<_>>()
            .concat();
    }
    let mut cursors = offsets.to_vec();
    let mut grouped = vec![0; offsets[offsets.len() - 1] * layout.words()];
    with_row_words!(layout, W => {
        let to = grouped.as_chunks_mut::<W>().0;
        for (rows, ids) in slices {
            for (row, id) in rows.as_chunks().0.iter().zip(*ids) {
                let cursor = &mut cursors[(id - first) as usize];
                to[*cursor] = *row;
                *cursor += 1;
            }
        }
    });
    grouped
}

pub fn program(layout: Layout) -> Program {
    let program = layout.program(&SOURCE).define("THREADS", THREADS);
    program.define("ITEMS", ITEMS)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PieceEntry {
    rows: DevicePtr,
    ids: DevicePtr,
    len: u32,
    id_bytes: u32,
}

/// Pieces on one stream, with their rows counted by group.
pub struct Counted<'a> {
    stream: &'a Stream,
    layout: Layout,
    pieces: &'a [DevicePiece],
    entries: Buffer<PieceEntry>,
    counts: Vec<u32>,
}

impl<'a> Counted<'a> {
    /// Every id must be below `groups`.
    pub fn new(
        stream: &'a Stream,
        layout: Layout,
        pieces: &'a [DevicePiece],
        groups: usize,
    ) -> Result<Self> {
        let total: usize = pieces.iter().map(|piece| piece.len).sum();
        if total > i32::MAX as usize {
            return Err(Error::OutOfMemory {
                requested: total * layout.words() * 8,
                available: i32::MAX as usize * layout.words() * 8,
                limit: "the largest sort",
            });
        }
        let entry = |piece: &DevicePiece| PieceEntry {
            rows: piece.rows.at(0),
            ids: piece.ids.at(0),
            len: piece.len as u32,
            id_bytes: piece.id_bytes as u32,
        };
        let mut counted = Self {
            stream,
            layout,
            pieces,
            entries: stream.upload(&pieces.iter().map(entry).collect::<Vec<_>>())?,
            counts: vec![total as u32],
        };
        if groups > 1 {
            let kernel = stream.kernel(&program(layout), "count_groups")?;
            let counts = stream.zeros::<u32>(groups)?;
            let local = if groups <= LOCAL_COUNTERS { groups } else { 0 };
            for (entries, launch) in counted.launches(TILES_PER_COUNT, local) {
                // SAFETY: the entries describe live pieces, and there is a counter for every id.
                unsafe { stream.launch(kernel, launch, &[&entries, &(local as u32), &counts]) }?;
            }
            counted.counts = stream.download(&counts)?;
        }
        Ok(counted)
    }

    pub fn counts(&self) -> &[u32] {
        &self.counts
    }

    /// The rows of the `chosen` groups, and a piece with the rest, each in order of group.
    pub fn scatter(&self, chosen: &[bool]) -> Result<(Buffer<u64>, DevicePiece)> {
        assert_eq!(chosen.len(), self.counts.len());
        let (stream, words) = (self.stream, self.layout.words());
        let each = || self.counts.iter().zip(chosen);
        let split: u32 = each()
            .map(|(count, &chosen)| count * u32::from(chosen))
            .sum();
        let mut next = [split, 0];
        let claim = |(count, &chosen): (&u32, &bool)| {
            let next = &mut next[usize::from(chosen)];
            std::mem::replace(next, *next + count)
        };
        let cursors = stream.upload(&each().map(claim).collect::<Vec<u32>>())?;
        let len = (next[0] - split) as usize;
        let rows = stream.alloc::<u64>(split as usize * words)?;
        let rest = DevicePiece {
            len,
            rows: stream.alloc(len * words)?,
            ids: stream.alloc(len * 4)?,
            id_bytes: 4,
        };
        let kernel = stream.kernel(&program(self.layout), "scatter_groups")?;
        let local = if cursors.len() <= LOCAL_CURSORS {
            cursors.len()
        } else {
            0
        };
        for (entries, launch) in self.launches(1, local) {
            let local = local as u32;
            // SAFETY: the cursors leave each group exactly the places that were counted for it.
            unsafe {
                stream.launch(
                    kernel,
                    launch,
                    &[
                        &entries, &local, &cursors, &rows, &split, &rest.rows, &rest.ids,
                    ],
                )
            }?;
        }
        Ok((rows, rest))
    }

    /// A grid has a row of blocks for each piece, so it takes a run of pieces of similar length.
    fn launches(&self, tiles_per_block: usize, counters: usize) -> Vec<(DevicePtr, Launch)> {
        let similar = |a: &DevicePiece, b: &DevicePiece| (a.len | 1).ilog2() == (b.len | 1).ilog2();
        let runs = self.pieces.chunk_by(similar);
        let mut first = 0;
        let launch = |run: &[DevicePiece]| {
            let longest = run.iter().map(|piece| piece.len).max().unwrap_or(0);
            let grid = (
                longest.div_ceil(THREADS * ITEMS * tiles_per_block),
                run.len(),
            );
            let entries = self.entries.at(first);
            first += run.len();
            (entries, Launch::new(grid, THREADS).shared(counters * 4))
        };
        runs.flat_map(|run| run.chunks(MOST_GRID_ROWS))
            .map(launch)
            .collect()
    }
}
