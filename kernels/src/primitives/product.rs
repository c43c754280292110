//! The host's side of `product.cuh`, the half-precision tile product on tensor cores.
//!
//! An operand is cut into slices of 64 elements, and stored slice by slice, row by row. Within a
//! row's 128 bytes, piece `i` of 16 bytes lies at `i ^ (row % 8)`. Any run of rows of one slice is
//! then one block of memory, already in the order that tensor cores read from shared memory without
//! bank conflicts, so a tile arrives by one plain bulk copy.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::device::{Buffer, DevicePtr, Gpu, Launch, Program, Stream};

/// The entry for [`Source::headers`](crate::device::Source::headers).
pub const HEADER: (&str, &str) = ("product.cuh", include_str!("product.cuh"));

pub const TILE_ROWS: usize = 128;
pub const TILE_COLUMNS: usize = 256;
/// The elements of a row that are multiplied in one step.
pub const SLICE: usize = 64;

const STAGE_BYTES: usize = (TILE_ROWS + TILE_COLUMNS) * SLICE * 2;
const STAGES: usize = 4;
/// Room to align the stages, and for their barriers.
const RING_BYTES: usize = 1024 + 16 * STAGES;
const WGMMA_THREADS: usize = 384;
const MMA_THREADS: usize = 256;
/// Longer strips let blocks drift apart, until they no longer share columns in the cache.
const MOST_STRIP_TILES: usize = 32;
/// With this many strips each, the blocks finish within a few percent of one another.
const STRIPS_PER_BLOCK: usize = 32;

/// The instructions that multiply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Product {
    /// `wgmma` on Hopper, and the portable form on other cards.
    #[default]
    Native,
    /// `mma`, which every card from compute capability 7.5 has.
    Portable,
}

impl Product {
    /// Adds the constants that `product.cuh` needs.
    pub fn specialise(self, program: Program) -> Program {
        program
            .define("ALLOW_WGMMA", u8::from(self == Self::Native))
            .define("TILE_ROWS", TILE_ROWS)
            .define("TILE_COLUMNS", TILE_COLUMNS)
            .define("SLICE", SLICE)
            .define("STAGES", STAGES)
            .define("WGMMA_THREADS", WGMMA_THREADS)
            .define("MMA_THREADS", MMA_THREADS)
    }

    /// The launch of a kernel that calls `grid_product` on this many strips.
    pub fn launch(self, gpu: &Gpu, strips: usize) -> Launch {
        let blocks = strips.min(gpu.info().multiprocessors);
        if self == Self::Native && gpu.info().compute_capability == (9, 0) {
            Launch::new(blocks, WGMMA_THREADS).shared(STAGES * STAGE_BYTES + RING_BYTES)
        } else {
            Launch::new(blocks, MMA_THREADS).shared(STAGE_BYTES)
        }
    }
}

/// An operand on the device. Its owner writes every element, padding included, through
/// `Halves::at`.
pub struct HalfMatrix {
    values: Buffer<u16>,
    rows: usize,
    slices: usize,
}

/// A [`HalfMatrix`] as a kernel's argument.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Halves {
    data: DevicePtr,
    rows: u64,
}

impl HalfMatrix {
    /// Pads `rows` to a multiple of [`TILE_COLUMNS`], and `dim` to one of [`SLICE`].
    pub fn alloc(stream: &Stream, rows: usize, dim: usize) -> Result<Self> {
        let (rows, slices) = (rows.next_multiple_of(TILE_COLUMNS), dim.div_ceil(SLICE));
        Ok(Self {
            values: stream.alloc(rows * slices * SLICE)?,
            rows,
            slices,
        })
    }

    /// The matrix of `values`, which are the bits of rows of `dim` halves.
    pub fn upload(stream: &Stream, values: &[u16], dim: usize) -> Result<Self> {
        let matrix = Self::alloc(stream, values.len() / dim, dim)?;
        let all = 0..matrix.values.len();
        stream.upload_with(&matrix.values, all, SLICE, |start, slab| {
            slab.fill(0);
            for (line, to) in (start / SLICE..).zip(slab.chunks_mut(SLICE)) {
                let (slice, row) = (line / matrix.rows, line % matrix.rows);
                let from = values.get(row * dim + slice * SLICE..(row + 1) * dim);
                for (piece, from) in (0..8).zip(from.unwrap_or_default().chunks(8)) {
                    to[8 * (piece ^ (row % 8))..][..from.len()].copy_from_slice(from);
                }
            }
        })?;
        Ok(matrix)
    }

    pub fn bytes(&self) -> usize {
        self.values.bytes()
    }

    /// The rows from `first` on, which is a multiple of 8.
    pub fn halves_from(&self, first: usize) -> Halves {
        assert!(first.is_multiple_of(8) && first < self.rows);
        Halves {
            data: self.values.at(first * SLICE),
            rows: self.rows as u64,
        }
    }

    pub fn padded_rows(&self) -> usize {
        self.rows
    }

    pub fn slices(&self) -> usize {
        self.slices
    }

    pub fn halves(&self) -> Halves {
        Halves {
            data: self.values.at(0),
            rows: self.rows as u64,
        }
    }
}

/// The strips that cover a rectangle of the product, as a kernel's argument.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StripGrid {
    row_tiles: u32,
    first_tile: u32,
    end_tile: u32,
    strip_tiles: u32,
}

impl StripGrid {
    /// Covers the first `rows` rows, and `columns`, which starts at a multiple of [`TILE_COLUMNS`].
    pub fn new(gpu: &Gpu, rows: usize, columns: Range<usize>) -> Self {
        assert!(columns.start.is_multiple_of(TILE_COLUMNS));
        let row_tiles = rows.div_ceil(TILE_ROWS);
        let tiles = columns.start / TILE_COLUMNS..columns.end.div_ceil(TILE_COLUMNS);
        let strips = gpu.info().multiprocessors * STRIPS_PER_BLOCK;
        Self {
            row_tiles: row_tiles as u32,
            first_tile: tiles.start as u32,
            end_tile: tiles.end as u32,
            strip_tiles: (row_tiles * tiles.len() / strips).clamp(1, MOST_STRIP_TILES) as u32,
        }
    }

    pub fn count(&self) -> usize {
        let strips = (self.end_tile - self.first_tile).div_ceil(self.strip_tiles);
        self.row_tiles as usize * strips as usize
    }
}
