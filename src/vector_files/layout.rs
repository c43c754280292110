//! Where a matrix lies in a file, and its rows as an Arrow list.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, ArrayRef, FixedSizeListArray, make_array};
use datafusion::arrow::buffer::{Buffer, MutableBuffer};
use datafusion::arrow::datatypes::{DataType, Field};

/// A layout that [`Self::checked`] returned lies within its file, so no sum here overflows.
#[derive(Debug, Clone)]
pub(super) struct Layout {
    /// A primitive type.
    pub element: DataType,
    pub is_big_endian: bool,
    pub order: Order,
    /// The byte at which the first row starts.
    pub start: usize,
    pub rows: usize,
    pub dim: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Order {
    Rows,
    /// Each row starts with its length, in four bytes.
    CountedRows,
    Columns,
}

impl Layout {
    /// The layout, if the file's `size` is what it needs.
    pub fn checked(self, size: u64) -> Result<Self, String> {
        let Self { rows, dim, .. } = self;
        if dim == 0 || i32::try_from(dim).is_err() {
            return Err(format!("says that its vectors have {dim} values"));
        }
        let needed = self.start as u128 + rows as u128 * self.row_bytes() as u128;
        match needed == u128::from(size) {
            true => Ok(self),
            false => Err(format!(
                "has {size} bytes, but {rows} vectors of {dim} {} values take {needed}",
                self.element
            )),
        }
    }

    pub fn data_type(&self) -> DataType {
        DataType::new_fixed_size_list(self.element.clone(), self.dim as i32, true)
    }

    /// The bytes of the file for each row.
    pub fn row_bytes(&self) -> usize {
        self.dim * self.width()
            + if self.order == Order::CountedRows {
                4
            } else {
                0
            }
    }

    fn width(&self) -> usize {
        self.element.primitive_width().unwrap_or(1)
    }

    /// The parts of the file that hold these rows.
    pub fn ranges(&self, rows: &Range<usize>) -> Vec<Range<u64>> {
        let range = |first: usize, step: usize| {
            let [start, end] =
                [rows.start, rows.end].map(|row| (self.start + (first + row) * step) as u64);
            start..end
        };
        match self.order {
            Order::Columns => (0..self.dim)
                .map(|column| range(column * self.rows, self.width()))
                .collect(),
            _ => vec![range(0, self.row_bytes())],
        }
    }

    /// The rows from the bytes of their [`ranges`](Self::ranges). The error is what is wrong with the file.
    pub fn vectors(&self, rows: &Range<usize>, mut parts: Vec<Buffer>) -> Result<ArrayRef, String> {
        if parts.iter().map(Buffer::len).sum::<usize>() != rows.len() * self.row_bytes() {
            return Err("became shorter while it was read".to_owned());
        }
        let (width, len) = (self.width(), rows.len() * self.dim);
        let mut values = match self.order {
            Order::Rows => parts.remove(0),
            Order::CountedRows => {
                let mut values = MutableBuffer::with_capacity(len * width);
                for (row, bytes) in rows.clone().zip(parts[0].chunks_exact(self.row_bytes())) {
                    if bytes[..4] != (self.dim as u32).to_le_bytes() {
                        return Err(format!(
                            "is damaged: vector {row} does not have the first one's length, {}",
                            self.dim
                        ));
                    }
                    values.extend_from_slice(&bytes[4..]);
                }
                values.into()
            }
            Order::Columns => {
                let mut values = MutableBuffer::with_capacity(len * width);
                for row in 0..rows.len() {
                    parts.iter().for_each(|column| {
                        values.extend_from_slice(&column[row * width..][..width])
                    });
                }
                values.into()
            }
        };
        if self.is_big_endian != cfg!(target_endian = "big") {
            let mut bytes = values.to_vec();
            bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
            values = bytes.into();
        }
        let values = ArrayData::builder(self.element.clone())
            .len(len)
            .add_buffer(values)
            .align_buffers(true)
            .build();
        let item = Arc::new(Field::new_list_field(self.element.clone(), true));
        let list = values.and_then(|values| {
            FixedSizeListArray::try_new(item, self.dim as i32, make_array(values), None)
        });
        Ok(Arc::new(
            list.map_err(|error| format!("cannot be read: {error}"))?,
        ))
    }
}
