//! The matrix on the GPU, in as few pieces as its memory allows.

use std::ops::Range;

use super::{Matrix, Rows, Valid, centre};
use crate::Result;
use crate::device::Stream;
use crate::distance::gpu::{DeviceRows, Method, Operand};
use crate::neighbors::pieces;
use crate::primitives::product::TILE_COLUMNS;

/// Some rows of the base on the device.
pub(super) struct Resident {
    /// The stream that owns the buffers, on which all work that reads them is queued.
    stream: Stream,
    rows: DeviceRows,
    operand: Operand,
}

/// A base that fits is left in `resident` for the next batch. A larger one passes through in parts.
pub(super) fn fill(
    stream: &Stream,
    matrix: Matrix<'_>,
    resident: &mut Option<Resident>,
    cells: &mut [f32],
) -> Result<()> {
    let Matrix {
        metric,
        queries,
        base,
    } = matrix;
    let (dim, columns) = (matrix.dim(), base.count());
    let method = Method::choose(metric, dim, [queries.element(), base.element()]);
    let upload = |stream: &Stream, rows: Valid<'_>, range: Range<usize>| {
        DeviceRows::upload(stream, rows.element(), (range.len(), dim), |row| {
            rows.row(range.start + row)
        })
    };
    // Half of what is free stays so, for the next step and for other work.
    let fitting = |row_bytes: usize| match stream.available_memory() / 2 / row_bytes {
        rows @ TILE_COLUMNS.. => rows / TILE_COLUMNS * TILE_COLUMNS,
        rows => rows.max(1),
    };

    let width = match resident {
        Some(_) => columns,
        None => fitting(method.row_bytes(dim, base.element()) + size_of::<f32>()),
    };
    for part in pieces(0..columns, width) {
        let held = match resident.take() {
            Some(held) => held,
            None => {
                let rows = upload(stream, base, part.clone())?;
                let operand = Operand::new(stream, metric, method, &rows, &centre(metric, &base))?;
                Resident {
                    stream: stream.clone(),
                    rows,
                    operand,
                }
            }
        };
        let stream = &held.stream;
        let height =
            fitting(method.row_bytes(dim, queries.element()) + part.len() * size_of::<f32>());
        for band in pieces(0..queries.count(), height) {
            let out = &mut cells[band.start * columns..band.end * columns];
            let values =
                held.operand
                    .distances(stream, &upload(stream, queries, band)?, &held.rows)?;
            if part.len() == columns {
                stream.download_into(&values, 0, out)?;
            } else {
                for (out, row) in out
                    .chunks_mut(columns)
                    .zip(stream.download(&values)?.chunks(part.len()))
                {
                    out[part.clone()].copy_from_slice(row);
                }
            }
        }
        *resident = (part.len() == columns).then_some(held);
    }
    Ok(())
}
