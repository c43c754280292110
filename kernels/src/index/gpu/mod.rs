//! An index on the GPU: the rows as they were given, their halves list by list, and the centres.

mod answers;
mod batch;
mod kmeans;
mod mutual;
mod programs;
mod stages;
mod walk;

use parking_lot::Mutex;

pub(super) use batch::Batch;
pub(super) use kmeans::train;
pub(crate) use programs::programs;

use super::Index;
use super::layout::{Layout, RUN, runs};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Stream};
use crate::distance::Metric;
use crate::neighbors::bound::{Bound, Frame};
use crate::neighbors::gpu::Packing;
use crate::neighbors::{Mirror, Rows};
use crate::primitives::product::{HalfMatrix, SLICE, TILE_COLUMNS};
use crate::vectors::Element;
use programs::{Kernels, Variant};

const THREADS: usize = 256;
const WARP: usize = 32;

/// Every buffer belongs to one stream.
pub(crate) struct Resident {
    raw: Mirror,
    packer: Packer,
    columns: Columns,
    centres: Option<Centres>,
    kernels: Mutex<Vec<(Variant, Kernels)>>,
}

/// Rounds rows into a frame.
struct Packer {
    metric: Metric,
    element: Element,
    centre: Buffer<f64>,
    scale: f64,
    bound: Bound,
}

/// The right side of a product, with a tile of padding, so that a tile may start at any column.
struct Operand {
    halves: HalfMatrix,
    biases: Buffer<f32>,
}

/// Rows in the order of a [`Layout`].
struct Columns {
    operand: Operand,
    rows: Buffer<u32>,
    /// The layout's lists, and lists of equal length for an exact search.
    lists: Starts,
    runs: Starts,
}

struct Starts {
    starts: Buffer<u32>,
    /// The tiles of the longest list.
    tiles: usize,
}

struct Centres {
    operand: Operand,
    count: usize,
}

/// Uploads the rows, if that leaves room for their halves and for a search.
pub(super) fn upload_if_fits(
    stream: &Stream,
    rows: &Rows<'_>,
    dim: usize,
) -> Result<Option<Mirror>> {
    let half_bytes = 2 * dim.next_multiple_of(SLICE) + 8;
    let bytes =
        rows.len() * (dim * rows.element().size() + half_bytes) + 8 * TILE_COLUMNS * half_bytes;
    (bytes + bytes / 4 <= stream.available_memory())
        .then(|| Mirror::of(stream, rows, dim))
        .transpose()
}

impl Resident {
    pub(super) fn new(index: &Index, element: Element, raw: Mirror) -> Result<Self> {
        let stream = raw.values().stream();
        let packer = Packer::new(stream, index.metric, element, &index.frame)?;
        let columns = Columns::new(stream, &packer, &raw, &index.layout)?;
        let centres = index.clusters.as_ref().map(|clusters| {
            let halves =
                HalfMatrix::upload(stream, bytemuck::cast_slice(&clusters.centres), index.dim)?;
            let mut biases = clusters.biases.clone();
            biases.resize(halves.padded_rows(), f32::NAN);
            let biases = stream.upload(&biases)?;
            Result::<_>::Ok(Centres {
                operand: Operand { halves, biases },
                count: clusters.len(),
            })
        });
        let centres = centres.transpose()?;
        stream.synchronize()?;
        Ok(Self {
            raw,
            packer,
            columns,
            centres,
            kernels: Mutex::default(),
        })
    }

    pub(super) fn raw(&self) -> &Mirror {
        &self.raw
    }

    pub(super) fn bytes(&self) -> usize {
        let Columns {
            operand,
            rows,
            lists,
            runs,
        } = &self.columns;
        let operands = self
            .centres
            .iter()
            .map(|centres| &centres.operand)
            .chain([operand]);
        let tables =
            rows.bytes() + lists.starts.bytes() + runs.starts.bytes() + self.packer.centre.bytes();
        self.raw.values().bytes()
            + tables
            + operands
                .map(|operand| operand.halves.bytes() + operand.biases.bytes())
                .sum::<usize>()
    }

    fn kernels(&self, stream: &Stream, variant: Variant) -> Result<Kernels> {
        let known = self
            .kernels
            .lock()
            .iter()
            .find(|known| known.0 == variant)
            .map(|known| known.1);
        if let Some(kernels) = known {
            return Ok(kernels);
        }
        let kernels = variant.load(stream)?;
        self.kernels.lock().push((variant, kernels));
        Ok(kernels)
    }
}

impl Packer {
    fn new(stream: &Stream, metric: Metric, element: Element, frame: &Frame) -> Result<Self> {
        Ok(Self {
            metric,
            element,
            centre: stream.upload(&frame.centre)?,
            scale: frame.scale,
            bound: Bound::half(frame),
        })
    }

    fn dim(&self) -> usize {
        self.centre.len()
    }

    fn packing(&self, values: DevicePtr, picks: DevicePtr, to: &HalfMatrix) -> Packing {
        Packing {
            values,
            picks,
            centre: self.centre.at(0),
            scale: self.scale,
            bound: self.bound,
            to: to.halves(),
            dim: self.dim() as u32,
            width: (to.slices() * SLICE) as u32,
        }
    }

    /// Packs the `count` rows of `raw` that `picks` names, or else all of them. They must be valid.
    fn pack(
        &self,
        stream: &Stream,
        raw: &Mirror,
        picks: Option<&Buffer<u32>>,
        count: usize,
    ) -> Result<Operand> {
        let halves = HalfMatrix::alloc(stream, count + TILE_COLUMNS, self.dim())?;
        let (padded, picks) = (
            halves.padded_rows(),
            picks.map(|picks| picks.at(0)).unwrap_or_default(),
        );
        let (biases, packing) = (
            stream.alloc(padded)?,
            self.packing(raw.values().at(0), picks, &halves),
        );
        let kernel = stream.kernel(&programs::pack(self.metric, self.element), "pack_columns")?;
        // SAFETY: there is a warp for each padded column, and each pick is a row of `raw` or padding.
        unsafe {
            stream.launch(
                kernel,
                Launch::covering(WARP * padded, THREADS),
                &[&packing, &(count as u32), &(padded as u32), &biases],
            )
        }?;
        Ok(Operand { halves, biases })
    }
}

impl Columns {
    fn new(stream: &Stream, packer: &Packer, raw: &Mirror, layout: &Layout) -> Result<Self> {
        let rows = stream.upload(&layout.rows)?;
        let starts = |starts: &[u32], width: usize| {
            Result::<_>::Ok(Starts {
                starts: stream.upload(starts)?,
                tiles: width.div_ceil(TILE_COLUMNS),
            })
        };
        Ok(Self {
            operand: packer.pack(stream, raw, Some(&rows), rows.len())?,
            lists: starts(&layout.starts, layout.width())?,
            runs: starts(&runs(rows.len()), RUN.min(rows.len()))?,
            rows,
        })
    }
}

impl Starts {
    fn len(&self) -> usize {
        self.starts.len() - 1
    }
}
