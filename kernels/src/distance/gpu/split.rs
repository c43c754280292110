//! Products on tensor cores to single precision, by splitting each value into two halves.

use super::matrix::{Cells, RUN};
use super::{BLOCK, DeviceRows, source};
use crate::Result;
use crate::device::{Argument, Buffer, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::primitives::product::{HalfMatrix, Product, SLICE, StripGrid};
use crate::vectors::Element;

static SOURCE: Source = source("distance_split", include_str!("split.cu"));

/// The share of a squared distance that may be wrong.
const TOLERANCE: f32 = 1e-4;

/// Whether tensor cores are the better way for this metric and length.
///
/// On short rows, writing the matrix takes longer than element-wise tiles do. On long ones the
/// product's error would send too many cells to be refined, or under `dot`, which cannot refine,
/// would pass a millionth of the product of the lengths.
pub(super) fn suits(metric: Metric, dim: usize) -> bool {
    match metric {
        Metric::Dot => (32..=1024).contains(&dim),
        _ => metric.embedding().is_some() && (32..=2048).contains(&dim),
    }
}

/// The device memory that one split row takes.
pub(super) fn row_bytes(dim: usize) -> usize {
    (3 * part(dim)).next_multiple_of(SLICE) * 2 + size_of::<[f32; 2]>()
}

/// Each third of a row fills whole instructions, so that small and large terms never share one.
fn part(dim: usize) -> usize {
    dim.next_multiple_of(16)
}

/// The kernel `split` for an element type, or without one the kernel `multiply`.
pub(super) fn program(metric: Metric, product: Product, element: Option<Element>) -> Program {
    let program = product
        .specialise(Program::new(&SOURCE))
        .define("METRIC", metric.cuda_type())
        .define("DOT", u8::from(metric == Metric::Dot))
        .define("RUN", RUN);
    match element {
        Some(element) => program.define("ELEMENT", element.cuda_type()),
        None => program,
    }
}

/// Which operand of the product some rows are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Left,
    Right,
}

pub(super) struct SplitRows {
    halves: HalfMatrix,
    sizes: Buffer<[f32; 2]>,
}

impl SplitRows {
    /// Embeds `rows`, takes `centre` from each, and splits them.
    pub fn new(
        stream: &Stream,
        metric: Metric,
        rows: &DeviceRows,
        centre: &Buffer<f64>,
        side: Side,
    ) -> Result<Self> {
        assert_eq!(centre.len(), rows.dim());
        let halves = HalfMatrix::alloc(stream, rows.rows(), 3 * part(rows.dim()))?;
        let sizes = stream.alloc(halves.padded_rows())?;
        let kernel = stream.kernel(
            &program(metric, Product::Portable, Some(rows.element())),
            "split",
        )?;
        let [count, dim, part, width] = [
            rows.rows(),
            rows.dim(),
            part(rows.dim()),
            halves.slices() * SLICE,
        ]
        .map(|size| size as u32);
        let is_right = u32::from(side == Side::Right);
        let arguments: &[&dyn Argument] = &[
            &rows.start(),
            &count,
            &dim,
            centre,
            &is_right,
            &part,
            &width,
            &halves.halves(),
            &sizes,
        ];
        // SAFETY: the grid has exactly one warp for each padded row, and the sizes are the buffers' own.
        unsafe {
            stream.launch(
                kernel,
                Launch::covering(32 * halves.padded_rows(), BLOCK),
                arguments,
            )
        }?;
        Ok(Self { halves, sizes })
    }

    /// Writes the distances from these rows to those of `right`.
    ///
    /// # Safety
    /// `cells` must be as large as it says, and have the rows of the two operands, of length `dim`.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        metric: Metric,
        product: Product,
        right: &Self,
        dim: usize,
        cells: Cells,
    ) -> Result<()> {
        // Each instruction adds 16 products and truncates about two units in the last place of a sum
        // that is at most half the two squared lengths. The split and the epilogue lose four more.
        let doubt = (dim.div_ceil(16) * 2 + 4) as f32 * f32::EPSILON / TOLERANCE;
        let grid = StripGrid::new(stream.gpu(), cells.rows as usize, 0..cells.columns as usize);
        let kernel = stream.kernel(&program(metric, product, None), "multiply")?;
        let slices = self.halves.slices() as u32;
        let arguments: &[&dyn Argument] = &[
            &self.halves.halves(),
            &self.sizes,
            &right.halves.halves(),
            &right.sizes,
            &slices,
            &grid,
            &doubt,
            &cells,
        ];
        // SAFETY: both operands are padded to whole tiles, and the caller vouches for the cells.
        unsafe {
            stream.launch(
                kernel,
                product.launch(stream.gpu(), grid.count()),
                arguments,
            )
        }
    }
}
