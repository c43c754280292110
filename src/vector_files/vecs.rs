//! The files of the search benchmarks, whose extension gives the type of their values.
//!
//! In a `vecs` file each vector starts with its length. A `bin` file starts with the number of vectors and their length.

use datafusion::arrow::datatypes::DataType;

use super::layout::{Layout, Order};

#[derive(Debug)]
pub(super) struct Kind {
    pub extension: &'static str,
    element: DataType,
    order: Order,
}

const fn kind(extension: &'static str, element: DataType, order: Order) -> Kind {
    Kind {
        extension,
        element,
        order,
    }
}

pub(super) static KINDS: [Kind; 8] = [
    kind("fvecs", DataType::Float32, Order::CountedRows),
    kind("bvecs", DataType::UInt8, Order::CountedRows),
    kind("ivecs", DataType::Int32, Order::CountedRows),
    kind("fbin", DataType::Float32, Order::Rows),
    kind("f16bin", DataType::Float16, Order::Rows),
    kind("u8bin", DataType::UInt8, Order::Rows),
    kind("i8bin", DataType::Int8, Order::Rows),
    kind("ibin", DataType::Int32, Order::Rows),
];

impl Kind {
    pub fn of(extension: &str) -> Option<&'static Self> {
        KINDS
            .iter()
            .find(|kind| kind.extension.eq_ignore_ascii_case(extension))
    }

    /// The layout of a file of `size` bytes that starts with `head`.
    pub fn layout(&self, head: &[u8], size: u64) -> Result<Layout, String> {
        let number = |index: usize| match head.as_chunks().0.get(index) {
            Some(&bytes) => Ok(u32::from_le_bytes(bytes) as usize),
            None => Err(format!("has {size} bytes, too few for a header")),
        };
        let mut layout = Layout {
            element: self.element.clone(),
            is_big_endian: false,
            order: self.order,
            start: 0,
            rows: 0,
            dim: number(0)?,
        };
        if self.order == Order::CountedRows {
            layout.rows = (size as usize).div_ceil(layout.row_bytes());
            return layout.checked(size);
        }
        (layout.start, layout.rows, layout.dim) = (8, number(0)?, number(1)?);
        // A file of true neighbours has their distances after their ids.
        let ids_only = (self.extension == "ibin" && size.is_multiple_of(2))
            .then(|| layout.clone().checked(size / 2 + 4));
        ids_only
            .filter(Result::is_ok)
            .unwrap_or_else(|| layout.checked(size))
    }
}
