//! Rows in the form in which a scan reads them, and the two scans: on tensor cores, and by tiles.

use std::cell::Cell;
use std::iter;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::scan::Candidates;
use super::{Block, Gpu, THREADS, source};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source};
use crate::distance::Metric;
use crate::distance::gpu::{TileFormat, TileRows};
use crate::neighbors::bound::{Bound, Frame};
use crate::neighbors::exact::Batch;
use crate::primitives::Shuffle;
use crate::primitives::product::{HalfMatrix, Halves, Product, SLICE, StripGrid, TILE_COLUMNS};

static SCAN: Source = source("neighbors_scan", include_str!("scan.cu"));
static SCAN_TILES: Source = source("neighbors_scan_tiles", include_str!("scan_tiles.cu"));

/// A tile's distance is within 1e-4 of the true one, so two of them can swap within twice that.
pub(super) const TILE_MARGIN: f64 = 1.00021;

pub(crate) fn scan_program(metric: Metric, product: Product) -> Program {
    product
        .specialise(Program::new(&SCAN))
        .define("DOT", u8::from(metric == Metric::Dot))
}

pub(super) fn tiles_program(format: TileFormat) -> Program {
    format.specialise(Program::new(&SCAN_TILES))
}

/// The arithmetic of a scan.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    TensorCores,
    Tiles,
}

/// A run of the base, in parts. Each is shuffled, so that any number of its first columns is an even
/// sample of it.
pub(super) struct Operand {
    pub rows: Range<usize>,
    pub method: Method,
    /// The columns of each part. There are several if the rows were still arriving.
    pub parts: Vec<Range<usize>>,
    /// How many of the parts have been filled in.
    ready: Cell<usize>,
    /// The row of the block that each column holds.
    pub picks: Buffer<u32>,
    pub form: Form,
}

pub(super) enum Form {
    Halves(Packed),
    Tiles(TileRows),
}

pub(super) struct Packed {
    frame: Frame,
    centre: Buffer<f64>,
    pub bound: Bound,
    pub biases: Buffer<f32>,
    halves: HalfMatrix,
}

/// The struct of `packing.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Packing {
    pub values: DevicePtr,
    pub picks: DevicePtr,
    pub centre: DevicePtr,
    pub scale: f64,
    pub bound: Bound,
    pub to: Halves,
    pub dim: u32,
    pub width: u32,
}

impl Packed {
    fn packing(&self, block: &Block, picks: &Buffer<u32>, to: &HalfMatrix) -> Packing {
        Packing {
            values: block.values.at(0),
            picks: picks.at(0),
            centre: self.centre.at(0),
            scale: self.frame.scale,
            bound: self.bound,
            to: to.halves(),
            dim: self.centre.len() as u32,
            width: (to.slices() * SLICE) as u32,
        }
    }
}

impl Operand {
    /// The most device memory that a row takes, in either form.
    pub fn row_bytes(batch: &Batch<'_>) -> usize {
        Method::TensorCores
            .row_bytes(batch)
            .max(Method::Tiles.row_bytes(batch))
    }
}

impl Method {
    pub fn row_bytes(self, batch: &Batch<'_>) -> usize {
        size_of::<(u32, f32)>()
            + match self {
                Self::TensorCores => 2 * batch.dim.next_multiple_of(SLICE),
                Self::Tiles => tile_format(batch).row_bytes(),
            }
    }
}

fn tile_format(batch: &Batch<'_>) -> TileFormat {
    TileFormat::new(
        batch.search.metric,
        batch.dim,
        [batch.queries.element(), batch.base.element()],
    )
}

/// Queues the scan of a range of an operand's columns.
pub(super) type ScanColumns<'a> = Box<dyn Fn(Range<usize>) -> Result<()> + 'a>;

impl Gpu<'_> {
    /// The operand of these rows: the one in `kept`, or a new one that takes its place.
    pub(super) fn operand<'o>(
        &self,
        block: &Block,
        rows: &Range<usize>,
        method: Method,
        kept: &'o mut Option<Operand>,
    ) -> Result<&'o Operand> {
        let fits = |operand: &Operand| match &operand.form {
            Form::Tiles(tiles) if tiles.format() != tile_format(self.batch) => false,
            _ => operand.rows == *rows && operand.method == method,
        };
        if let Some(operand) = kept.take().filter(fits) {
            return Ok(kept.insert(operand));
        }
        let picks = self.stream.alloc(rows.len())?;
        let (form, mut ends) = match method {
            Method::TensorCores => (Form::Halves(self.packed(rows)?), block.awaited_ends()),
            Method::Tiles => {
                self.shuffle(block, rows, &picks, &(0..rows.len()))?;
                (Form::Tiles(self.tile_rows(block, &picks)?), Vec::new())
            }
        };
        ends.retain(|&end| rows.start == block.rows.start && end < rows.len());
        ends.push(rows.len());
        let starts = iter::once(0).chain(ends.clone());
        Ok(kept.insert(Operand {
            rows: rows.clone(),
            method,
            parts: starts.zip(ends).map(|(start, end)| start..end).collect(),
            ready: Cell::new(0),
            picks,
            form,
        }))
    }

    /// Fills in a part of the operand, once its rows have arrived. Parts are asked for in order.
    pub(super) fn fill(&self, block: &Block, operand: &Operand, part: usize) -> Result<()> {
        let (Form::Halves(packed), true) = (&operand.form, part == operand.ready.get()) else {
            return Ok(());
        };
        let columns = &operand.parts[part];
        self.shuffle(block, &operand.rows, &operand.picks, columns)?;
        let packing = packed.packing(block, &operand.picks, &packed.halves);
        let (first, end) = (columns.start as u32, columns.end as u32);
        let launch = Launch::covering(32 * columns.len().next_multiple_of(TILE_COLUMNS), THREADS);
        let kernel = block.kernel(self.stream, "pack_rows")?;
        // SAFETY: a part starts a tile, there is one warp for each of its padded columns, and the picks
        // are rows of the block.
        unsafe {
            self.stream.launch(
                kernel,
                launch,
                &[&packing, &first, &end, &block.valid, &packed.biases],
            )
        }?;
        operand.ready.set(part + 1);
        Ok(())
    }

    /// Waits for the rows of some columns, and picks them.
    fn shuffle(
        &self,
        block: &Block,
        rows: &Range<usize>,
        picks: &Buffer<u32>,
        columns: &Range<usize>,
    ) -> Result<()> {
        let first = rows.start - block.rows.start;
        block.wait(self.stream, first + columns.end)?;
        let shuffle = Shuffle::new(first + columns.start..first + columns.end);
        let (kernel, launch) = (
            block.kernel(self.stream, "shuffle")?,
            Launch::covering(columns.len(), THREADS),
        );
        // SAFETY: the kernel writes one pick for each column.
        unsafe {
            self.stream
                .launch(kernel, launch, &[&shuffle, &picks.at(columns.start)])
        }
    }

    /// Prepares `queries` for the operand, and starts their candidates from their limits so far.
    pub(super) fn start_scan<'s>(
        &'s self,
        block: &'s Block,
        operand: &'s Operand,
        queries: &[u32],
        candidates: &mut Candidates,
    ) -> Result<ScanColumns<'s>> {
        let (stream, search) = (self.stream, self.batch.search);
        let limits = queries
            .iter()
            .map(|&query| self.batch.best.limit(query as usize));
        let (picks, slots) = (stream.upload(queries)?, queries.len());
        match &operand.form {
            Form::Halves(packed) => {
                let reaches = stream.upload(
                    &limits
                        .map(|limit| packed.frame.reach(limit))
                        .collect::<Vec<_>>(),
                )?;
                let halves = HalfMatrix::alloc(stream, slots, self.batch.dim)?;
                let (packing, candidates) = (
                    packed.packing(&self.queries, &picks, &halves),
                    candidates.argument(),
                );
                let launch = Launch::covering(32 * halves.padded_rows(), THREADS);
                let kernel = self.queries.kernel(stream, "pack_queries")?;
                // SAFETY: there is one warp for each padded slot, and the candidates are padded alike.
                unsafe { stream.launch(kernel, launch, &[&packing, &reaches, &candidates]) }?;
                let kernel = stream.kernel(&scan_program(search.metric, search.product), "scan")?;
                Ok(Box::new(move |columns| {
                    let grid = StripGrid::new(stream.gpu(), slots, columns);
                    let launch = search.product.launch(stream.gpu(), grid.count());
                    let (left, right, slices) = (
                        halves.halves(),
                        packed.halves.halves(),
                        halves.slices() as u32,
                    );
                    // SAFETY: the operands, the biases and the candidates are padded to whole tiles.
                    unsafe {
                        stream.launch(
                            kernel,
                            launch,
                            &[&left, &right, &slices, &grid, &packed.biases, &candidates],
                        )
                    }
                }))
            }
            Form::Tiles(rows) => {
                let thresholds: Vec<_> = limits
                    .map(|limit| ((-limit * TILE_MARGIN) as f32).next_down())
                    .collect();
                candidates.thresholds = stream.upload(&thresholds)?;
                let (left, candidates) = (
                    self.tile_rows(&self.queries, &picks)?,
                    candidates.argument(),
                );
                let kernel = stream.kernel(&tiles_program(rows.format()), "scan_tiles")?;
                let p = search.metric.p().unwrap_or(0.0) as f32;
                Ok(Box::new(move |columns| {
                    let tiles =
                        slots.div_ceil(TileFormat::TILE) * columns.len().div_ceil(TileFormat::TILE);
                    let launch = Launch::new(tiles, TileFormat::THREADS);
                    let (left, right, first, end) = (
                        left.operand(),
                        rows.operand(),
                        columns.start as u32,
                        columns.end as u32,
                    );
                    // SAFETY: the operands are padded to whole tiles; the kernel checks slots and columns.
                    unsafe {
                        stream.launch(
                            kernel,
                            launch,
                            &[
                                &left,
                                &right,
                                &p,
                                &first,
                                &end,
                                &operand.picks,
                                &block.valid,
                                &candidates,
                            ],
                        )
                    }
                }))
            }
        }
    }

    /// Room for the rows' halves, and their frame.
    fn packed(&self, rows: &Range<usize>) -> Result<Packed> {
        let Batch {
            search, base, dim, ..
        } = *self.batch;
        let frame = Frame::fit(search.metric, base, rows.clone(), dim);
        let halves = HalfMatrix::alloc(self.stream, rows.len(), dim)?;
        Ok(Packed {
            centre: self.stream.upload(&frame.centre)?,
            bound: Bound::half(&frame),
            biases: self.stream.alloc(halves.padded_rows())?,
            frame,
            halves,
        })
    }

    fn tile_rows(&self, block: &Block, picks: &Buffer<u32>) -> Result<TileRows> {
        let (format, values) = (tile_format(self.batch), block.values.at(0));
        // SAFETY: the picks are rows of the block.
        unsafe {
            TileRows::gather(
                self.stream,
                format,
                values,
                block.element,
                Some(picks.at(0)),
                picks.len(),
            )
        }
    }
}
