//! Vectors on the device, as the user gave them.

use crate::Result;
use crate::device::{Appender, Buffer, DevicePtr, Stream};
use crate::vectors::{Element, Values};

/// Rows of one length and element type, end to end in device memory.
pub struct DeviceRows {
    bytes: Buffer<u8>,
    element: Element,
    dim: usize,
}

impl DeviceRows {
    /// Uploads `row(0)` to `row(rows - 1)`, which have the type `element`. A row whose length is not
    /// `dim` becomes zeros. `dim` must be above 0.
    pub fn upload<'a>(
        stream: &Stream,
        element: Element,
        (rows, dim): (usize, usize),
        row: impl Fn(usize) -> Values<'a> + Sync,
    ) -> Result<Self> {
        let row_bytes = dim * element.size();
        let bytes = stream.alloc(rows * row_bytes)?;
        stream.upload_with(&bytes, 0..bytes.len(), row_bytes, gather(row_bytes, row))?;
        Ok(Self {
            bytes,
            element,
            dim,
        })
    }

    /// As [`Self::upload`], on this thread alone: for callers that keep the other cores busy.
    pub fn upload_alone<'a>(
        stream: &Stream,
        element: Element,
        (rows, dim): (usize, usize),
        row: impl Fn(usize) -> Values<'a>,
    ) -> Result<Self> {
        let row_bytes = dim * element.size();
        let mut appender = Appender::new(stream.alloc(rows * row_bytes)?);
        appender.append(rows * row_bytes, gather(row_bytes, row))?;
        Ok(Self {
            bytes: appender.finish()?,
            element,
            dim,
        })
    }

    pub fn element(&self) -> Element {
        self.element
    }

    pub fn dim(&self) -> usize {
        self.dim
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / (self.dim * self.element.size())
    }

    /// The address of the first value.
    pub fn start(&self) -> DevicePtr {
        self.bytes.at(0)
    }
}

/// Fills a piece of the rows' bytes, which may start and end inside a row.
fn gather<'a>(row_bytes: usize, row: impl Fn(usize) -> Values<'a>) -> impl Fn(usize, &mut [u8]) {
    move |start, mut piece| {
        let (mut index, mut offset) = (start / row_bytes, start % row_bytes);
        while !piece.is_empty() {
            let (part, rest) = piece.split_at_mut(piece.len().min(row_bytes - offset));
            match row(index).bytes() {
                source if source.len() == row_bytes => {
                    part.copy_from_slice(&source[offset..][..part.len()])
                }
                _ => part.fill(0),
            }
            (piece, index, offset) = (rest, index + 1, 0);
        }
    }
}
