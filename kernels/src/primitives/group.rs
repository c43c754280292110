//! Bringing the rows of each group together on the GPU.

use bytemuck::{Pod, Zeroable};

use super::buckets::{HostPiece, LooseRows};
use super::rows::{Layout, ROWS_HEADER};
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

/// Rows on the device, and the group of each in `id_bytes` bytes. With none, all are in group 0.
pub struct DevicePiece {
    pub len: usize,
    pub rows: Buffer<u64>,
    pub ids: Buffer<u8>,
    pub id_bytes: usize,
}

impl DevicePiece {
    pub fn upload(stream: &Stream, layout: Layout, piece: &HostPiece) -> Result<Self> {
        Ok(Self {
            len: piece.words().len() / layout.words(),
            rows: stream.upload(piece.words())?,
            ids: stream.upload(bytemuck::cast_slice(&piece.ids()))?,
            id_bytes: 4,
        })
    }

    pub fn download(&self) -> Result<LooseRows> {
        let stream = self.rows.stream();
        let bytes = self.ids.stream().download(&self.ids)?;
        let widen = |id: &[u8]| {
            id.iter()
                .rfold(0, |wide, &byte| wide << 8 | u32::from(byte))
        };
        Ok(LooseRows {
            rows: stream.download(&self.rows)?,
            ids: bytes.chunks(self.id_bytes.max(1)).map(widen).collect(),
        })
    }

    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        self.rows.move_to(stream)?;
        self.ids.move_to(stream)
    }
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
