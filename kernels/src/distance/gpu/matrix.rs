//! The distance matrix of rows that are on the device: a fast kernel writes every cell, and a second
//! one recomputes in double precision the few that the first was unsure of.

use bytemuck::{Pod, Zeroable};

use super::split::{self, Side, SplitRows};
use super::{BLOCK, DeviceRows, TileFormat, TileRows, pair_program, source};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::primitives::product::Product;
use crate::vectors::Element;

static TILED: Source = source("distance_tiled", include_str!("tiled.cu"));
static REFINE: Source = source("distance_refine", include_str!("refine.cu"));

/// The cells of a row that share one flag.
pub(super) const RUN: usize = 128;
/// Enough warps to fill a GPU several times over.
const REFINE_WARPS: usize = 1 << 16;

/// The struct of `cells.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Cells {
    values: DevicePtr,
    flags: DevicePtr,
    pub rows: u32,
    pub columns: u32,
}

pub(super) fn tiled_program(format: TileFormat) -> Program {
    format.specialise(Program::new(&TILED)).define("RUN", RUN)
}

pub(super) fn refine_program(metric: Metric, elements: [Element; 2], dim: usize) -> Program {
    pair_program(&REFINE, metric, elements, dim)
        .define("BLOCK", BLOCK)
        .define("RUN", RUN)
}

/// The fast kernel of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Tiles(TileFormat),
    TensorCores(Product),
}

impl Method {
    /// The faster kernel for queries and base rows of the types `elements`.
    pub fn choose(metric: Metric, dim: usize, elements: [Element; 2]) -> Self {
        match split::suits(metric.simplest(), dim) {
            true => Method::TensorCores(Product::Native),
            false => Method::Tiles(TileFormat::new(metric, dim, elements)),
        }
    }

    /// The device memory that a row takes once it is uploaded and prepared.
    pub fn row_bytes(self, dim: usize, element: Element) -> usize {
        dim * element.size()
            + match self {
                Method::Tiles(format) => format.row_bytes(),
                Method::TensorCores(_) => split::row_bytes(dim),
            }
    }
}

/// Valid base rows, prepared once to be compared with any number of queries.
pub struct Operand {
    metric: Metric,
    prepared: Prepared,
    shape: (usize, usize),
}

enum Prepared {
    Tiles(TileRows),
    TensorCores {
        product: Product,
        rows: SplitRows,
        centre: Buffer<f64>,
    },
}

impl Operand {
    /// `centre` is a point near the embedded rows, such as [`centre`](crate::distance::centre)
    /// gives. It changes the speed, but not the answers.
    pub fn new(
        stream: &Stream,
        metric: Metric,
        method: Method,
        base: &DeviceRows,
        centre: &[f64],
    ) -> Result<Self> {
        let metric = metric.simplest();
        let prepared = match method {
            Method::Tiles(format) => Prepared::Tiles(TileRows::new(stream, format, base)?),
            Method::TensorCores(product) => {
                let centre = stream.upload(centre)?;
                let rows = SplitRows::new(stream, metric, base, &centre, Side::Right)?;
                Prepared::TensorCores {
                    product,
                    rows,
                    centre,
                }
            }
        };
        Ok(Self {
            metric,
            prepared,
            shape: (base.rows(), base.dim()),
        })
    }

    /// Queues the matrix of the distances from each of the valid `queries` to each row of `base`,
    /// which must be the rows that were prepared.
    pub fn distances(
        &self,
        stream: &Stream,
        queries: &DeviceRows,
        base: &DeviceRows,
    ) -> Result<Buffer<f32>> {
        let (rows, (columns, dim)) = (queries.rows(), self.shape);
        assert!((base.rows(), base.dim()) == self.shape && queries.dim() == dim);
        assert!(rows.max(columns) <= i32::MAX as usize);
        let values = stream.alloc(rows * columns)?;
        let flags = stream.zeros::<u8>(rows * columns.div_ceil(RUN))?;
        let cells = Cells {
            values: values.at(0),
            flags: flags.at(0),
            rows: rows as u32,
            columns: columns as u32,
        };
        let p = self.metric.p().unwrap_or(0.0);

        match &self.prepared {
            Prepared::Tiles(right) => {
                let left = TileRows::new(stream, right.format(), queries)?;
                let kernel = stream.kernel(&tiled_program(right.format()), "tiled")?;
                let tiles = rows.div_ceil(TileFormat::TILE) * columns.div_ceil(TileFormat::TILE);
                let launch = Launch::new(tiles, TileFormat::THREADS);
                // SAFETY: both operands are padded to whole tiles, and stores are checked against `cells`.
                unsafe {
                    stream.launch(
                        kernel,
                        launch,
                        &[&left.operand(), &right.operand(), &(p as f32), &cells],
                    )
                }?;
            }
            Prepared::TensorCores {
                product,
                rows: right,
                centre,
            } => {
                let left = SplitRows::new(stream, self.metric, queries, centre, Side::Left)?;
                // SAFETY: `cells` was allocated for these operands.
                unsafe { left.multiply(stream, self.metric, *product, right, dim, cells) }?;
            }
        }

        let program = refine_program(self.metric, [queries.element(), base.element()], dim);
        let share = flags.len().div_ceil(REFINE_WARPS).clamp(1, 32);
        let launch = Launch::covering(32 * flags.len().div_ceil(share), BLOCK);
        let (kernel, dim, share) = (stream.kernel(&program, "refine")?, dim as u32, share as u32);
        // SAFETY: the rows have the program's types, and the shape that `cells` gives.
        unsafe {
            stream.launch(
                kernel,
                launch,
                &[&queries.start(), &base.start(), &dim, &p, &cells, &share],
            )
        }?;
        Ok(values)
    }
}
