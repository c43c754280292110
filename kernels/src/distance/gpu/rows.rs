//! Vectors on the device, as the user gave them.

use crate::Result;
use crate::device::{Buffer, DevicePtr, Stream};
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
        stream.upload_with(
            &bytes,
            0..bytes.len(),
            row_bytes,
            |start, mut slab: &mut [u8]| {
                let (mut index, mut offset) = (start / row_bytes, start % row_bytes);
                while let Some(part) = slab
                    .split_off_mut(..slab.len().min(row_bytes - offset))
                    .filter(|part| !part.is_empty())
                {
                    match row(index).bytes() {
                        source if source.len() == row_bytes => {
                            part.copy_from_slice(&source[offset..][..part.len()])
                        }
                        _ => part.fill(0),
                    }
                    (index, offset) = (index + 1, 0);
                }
            },
        )?;
        Ok(Self {
            bytes,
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
