//! The distances of pairs of vectors, in double precision.

use super::{BLOCK, DeviceRows, lanes, pair_program, source};
use crate::Result;
use crate::device::{Argument, Launch, Program, Source, Stream};
use crate::distance::{Metric, Pairs};
use crate::vectors::{Element, Vectors};

static SOURCE: Source = source("distance_paired", include_str!("paired.cu"));

/// The device memory that one call takes at a time.
const CHUNK_BYTES: usize = 64 << 20;

pub(super) fn program(metric: Metric, elements: [Element; 2], dim: usize) -> Program {
    pair_program(&SOURCE, metric, elements, dim)
}

/// Writes the distance of each pair of valid vectors of length `dim`. Other pairs of that length
/// get NaN or infinity, and the rest anything.
pub fn distances(
    stream: &Stream,
    metric: Metric,
    pairs: Pairs<'_>,
    dim: usize,
    out: &mut [f64],
) -> Result<()> {
    let elements = [pairs.left.element(), pairs.right.element()];
    let kernel = stream.kernel(&program(metric.simplest(), elements, dim), "paired")?;
    let pair_bytes = dim * (elements[0].size() + elements[1].size()) + size_of::<f64>();
    // Other partitions draw on the same memory.
    let chunk = (CHUNK_BYTES.min(stream.available_memory() / 32) / pair_bytes).max(1);
    for (index, out) in out.chunks_mut(chunk).enumerate() {
        let upload = |side: Vectors<'_>| {
            let (first, rows, stride) = if side.len() == 1 {
                (0, 1, 0)
            } else {
                (index * chunk, out.len(), dim)
            };
            let rows = DeviceRows::upload_alone(stream, side.element(), (rows, dim), |row| {
                side.row(first + row)
            });
            rows.map(|rows| (rows, stride as u64))
        };
        let ((left, left_stride), (right, right_stride)) =
            (upload(pairs.left)?, upload(pairs.right)?);
        let distances = stream.alloc::<f64>(out.len())?;
        let (rows, p) = (out.len() as u64, metric.p().unwrap_or(0.0));
        let arguments: &[&dyn Argument] = &[
            &left.start(),
            &left_stride,
            &right.start(),
            &right_stride,
            &rows,
            &(dim as u32),
            &p,
            &distances,
        ];
        // SAFETY: each side has the program's type, and either `rows` rows or one and no stride.
        unsafe {
            stream.launch(
                kernel,
                Launch::covering(out.len() * lanes(dim), BLOCK),
                arguments,
            )
        }?;
        stream.download_into(&distances, 0, out)?;
    }
    Ok(())
}
