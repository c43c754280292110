//! The header of NumPy's `.npy` file: a magic string, a version, a length, and then a Python dictionary such as
//! `{'descr': '<f4', 'fortran_order': False, 'shape': (1000, 384), }`.

use datafusion::arrow::datatypes::DataType;

use super::layout::{Layout, Order};

/// The layout of a file of `size` bytes that starts with `head`.
pub(super) fn layout(head: &[u8], size: u64) -> Result<Layout, String> {
    let (start, len) =
        match head.strip_prefix(b"\x93NUMPY") {
            Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]).into()),
            Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
            Some(&[version @ 4..=u8::MAX, ..]) => {
                return Err(format!(
                    "has format version {version}, but this release reads up to 3"
                ));
            }
            None if head.starts_with(b"PK") => return Err(
                "is a zip archive, as .npz files are: unzip it, or save one array with numpy.save"
                    .to_owned(),
            ),
            _ => return Err("is not a NumPy file".to_owned()),
        };
    let damaged = || "has a damaged header".to_owned();
    let header = head
        .get(start..start + len)
        .and_then(|header| str::from_utf8(header).ok())
        .ok_or_else(damaged)?;
    let header: String = header.replace('"', "'").split_whitespace().collect();
    let value = |key: &str| {
        Ok::<_, String>(
            header
                .split_once(&format!("'{key}':"))
                .ok_or_else(damaged)?
                .1,
        )
    };

    let descr = value("descr")?
        .strip_prefix('\'')
        .and_then(|text| text.split('\'').next());
    let descr = descr.ok_or("holds records: save the field with the vectors alone")?;
    let element = match descr.trim_start_matches(['<', '>', '|', '=']) {
        "f2" => DataType::Float16,
        "f4" => DataType::Float32,
        "f8" => DataType::Float64,
        "i1" => DataType::Int8,
        "i2" => DataType::Int16,
        "i4" => DataType::Int32,
        "i8" => DataType::Int64,
        "u1" | "b1" => DataType::UInt8,
        "u2" => DataType::UInt16,
        "u4" => DataType::UInt32,
        "u8" => DataType::UInt64,
        "O" => return Err("holds Python objects: save numpy.stack(vectors) instead".to_owned()),
        _ => {
            return Err(format!(
                "holds values of type '{descr}', but vectors need floats, integers or booleans"
            ));
        }
    };
    let order = match value("fortran_order")? {
        text if text.starts_with("True") => Order::Columns,
        text if text.starts_with("False") => Order::Rows,
        _ => return Err(damaged()),
    };
    let shape = value("shape")?
        .strip_prefix('(')
        .and_then(|text| text.split_once(')'))
        .ok_or_else(damaged)?
        .0;
    // Python 2 wrote a long integer as `3L`.
    let lengths = shape
        .split_terminator(',')
        .map(|length| length.trim_end_matches('L').parse());
    let mut lengths: Vec<usize> = lengths.collect::<Result<_, _>>().map_err(|_| damaged())?;
    // Stacking the outputs of a model that takes batches leaves an axis of length 1.
    while let Some(axis) = lengths
        .iter()
        .rposition(|&length| length == 1)
        .filter(|_| lengths.len() > 2)
    {
        lengths.remove(axis);
    }
    let (rows, dim) = match lengths[..] {
        [dim] => (1, dim),
        [rows, dim] => (rows, dim),
        _ => {
            return Err(format!(
                "has the shape ({shape}), but needs one axis for the rows and one for their values"
            ));
        }
    };
    let layout = Layout {
        element,
        is_big_endian: descr.starts_with('>'),
        order,
        start: start + len,
        rows,
        dim,
    };
    layout.checked(size)
}
