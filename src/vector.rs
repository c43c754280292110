//! Reads any Arrow column of vectors in place.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, LargeListArray, OffsetSizeTrait};
use datafusion::arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{internal_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::vectors::{Element, Span, Values, Vectors};

/// Checks, while planning, that `function` can read values of this type as vectors under `metric`.
pub(crate) fn check_type(function: &str, data_type: &DataType, metric: Metric) -> Result<()> {
    let item = list_item(data_type).map(|item| item.data_type());
    if let DataType::Dictionary(_, values) = data_type {
        check_type(function, values, metric)
    } else if data_type.is_null() || item.is_some_and(DataType::is_null) {
        Ok(())
    } else if metric == Metric::BitHamming {
        if data_type.is_binary() || item.is_some_and(DataType::is_integer) {
            return Ok(());
        }
        plan_err!(
            "{function} needs binary values or lists of integers under bit_hamming, but got {data_type}"
        )
    } else if item.is_some_and(|item| stored_type(item).is_some()) {
        Ok(())
    } else if data_type.is_string() {
        plan_err!(
            "{function} needs vectors, but got {data_type}: convert text with to_vector('[1, 2, 3]')"
        )
    } else {
        plan_err!("{function} needs vectors, which are lists of numbers, but got {data_type}")
    }
}

/// The items of a list of any layout.
pub(crate) fn list_item(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::{FixedSizeList, LargeList, LargeListView, List, ListView};
    match data_type {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _) => Some(item),
        _ => None,
    }
}

/// Lists of any layout, with their items cast. A slice of a list still holds the items of the whole, and
/// Arrow's cast would convert them all.
pub(crate) fn cast_items(lists: &dyn Array, item: &DataType) -> Result<LargeListArray> {
    let own = list_item(lists.data_type()).map_or(item, |own| own.data_type());
    let lists = cast(lists, &DataType::new_large_list(own.clone(), true))?;
    let (_, offsets, items, nulls) = lists.as_list::<i64>().clone().into_parts();
    let (first, end) = (offsets[0] as usize, offsets[lists.len()] as usize);
    Ok(LargeListArray::try_new(
        Arc::new(Field::new_list_field(item.clone(), true)),
        OffsetBuffer::from_lengths(offsets.lengths()),
        cast(&items.slice(first, end - first), item)?,
        nulls,
    )?)
}

/// The type as which a list's items are read. It is their own for floats and integers.
fn stored_type(item: &DataType) -> Option<(DataType, Element)> {
    let element = match item {
        DataType::Float16 => Element::F16,
        DataType::Float32 => Element::F32,
        DataType::Float64 => Element::F64,
        DataType::Int8 => Element::I8,
        DataType::Int16 => Element::I16,
        DataType::Int32 => Element::I32,
        DataType::Int64 => Element::I64,
        DataType::UInt8 => Element::U8,
        DataType::UInt16 => Element::U16,
        DataType::UInt32 => Element::U32,
        DataType::UInt64 => Element::U64,
        DataType::Null | DataType::Boolean => return stored_type(&DataType::UInt8),
        _ if item.is_decimal() => return stored_type(&DataType::Float64),
        _ => return None,
    };
    Some((item.clone(), element))
}

/// A column of vectors that shares the array's memory. A row that is NULL, or holds NULL, is empty.
#[derive(Clone, Debug)]
pub(crate) struct VectorColumn {
    element: Element,
    values: Buffer,
    layout: Layout,
}

#[derive(Clone, Debug)]
enum Layout {
    /// The values are exactly the rows, which have this length, above 0.
    Dense(usize),
    Ragged(Arc<[Span]>),
}

impl VectorColumn {
    /// Views an array whose type passed [`check_type`]. Under `bit_hamming` the rows are bytes.
    pub fn try_new(array: &dyn Array, metric: Metric) -> Result<Self> {
        let column = Self::of(array)?;
        Ok(if metric == Metric::BitHamming {
            column.into_bytes()
        } else {
            column
        })
    }

    fn of(array: &dyn Array) -> Result<Self> {
        let fixed = |dim: i32| {
            (0..array.len()).map(move |row| Span {
                start: row * dim as usize,
                len: dim as usize,
            })
        };
        let bytes = |values: &Buffer, spans| {
            Ok(Self::new(Element::U8, values.clone(), spans, array.nulls()))
        };
        match array.data_type() {
            DataType::FixedSizeList(_, dim @ 1..)
                if array.null_count() == 0
                    && array.as_fixed_size_list().values().logical_null_count() == 0 =>
            {
                let (element, values) = stored(array.as_fixed_size_list().values())?;
                Ok(Self {
                    element,
                    values,
                    layout: Layout::Dense(*dim as usize),
                })
            }
            DataType::FixedSizeList(_, dim) => Self::of_list(
                array,
                array.as_fixed_size_list().values(),
                fixed(*dim).collect(),
            ),
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                Self::of_list(array, list.values(), between(list.offsets()))
            }
            DataType::LargeList(_) => {
                let list = array.as_list::<i64>();
                Self::of_list(array, list.values(), between(list.offsets()))
            }
            DataType::ListView(_) => Self::of_list_view::<i32>(array),
            DataType::LargeListView(_) => Self::of_list_view::<i64>(array),
            DataType::FixedSizeBinary(dim) => {
                bytes(array.as_fixed_size_binary().values(), fixed(*dim).collect())
            }
            DataType::Binary => {
                let binary = array.as_binary::<i32>();
                bytes(binary.values(), between(binary.offsets()))
            }
            DataType::LargeBinary => {
                let binary = array.as_binary::<i64>();
                bytes(binary.values(), between(binary.offsets()))
            }
            DataType::BinaryView | DataType::Null => {
                Self::of(&cast(array, &DataType::LargeBinary)?)
            }
            DataType::Dictionary(_, values) => Self::of(&cast(array, values)?),
            other => Err(internal_datafusion_err!("{other} is not a vector")),
        }
    }

    fn of_list_view<O: OffsetSizeTrait>(array: &dyn Array) -> Result<Self> {
        let list = array.as_list_view::<O>();
        let span = |(start, len): (&O, &O)| Span {
            start: start.as_usize(),
            len: len.as_usize(),
        };
        Self::of_list(
            array,
            list.values(),
            list.offsets().iter().zip(list.sizes()).map(span).collect(),
        )
    }

    fn of_list(list: &dyn Array, items: &ArrayRef, mut spans: Vec<Span>) -> Result<Self> {
        // A slice of a list still holds the items of the whole.
        let used = || spans.iter().filter(|span| span.len > 0);
        let first = used().map(|span| span.start).min().unwrap_or(0);
        let end = used().map(|span| span.start + span.len).max().unwrap_or(0);
        let items = items.slice(first, end - first);
        let holes = items.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        for span in &mut spans {
            span.start = span.start.clamp(first, end) - first;
            if holes
                .as_ref()
                .is_some_and(|holes| holes.slice(span.start, span.len).null_count() > 0)
            {
                span.len = 0;
            }
        }
        let (element, values) = stored(&items)?;
        Ok(Self::new(element, values, spans, list.nulls()))
    }

    fn new(
        element: Element,
        values: Buffer,
        mut spans: Vec<Span>,
        nulls: Option<&NullBuffer>,
    ) -> Self {
        for (span, valid) in spans.iter_mut().zip(nulls.into_iter().flatten()) {
            span.len *= usize::from(valid);
        }
        let Span { start, len: dim } = spans.first().copied().unwrap_or_default();
        let in_place = |(row, span): (usize, &Span)| {
            *span
                == Span {
                    start: start + row * dim,
                    len: dim,
                }
        };
        if dim > 0 && spans.iter().enumerate().all(in_place) {
            let values = values
                .slice_with_length(start * element.size(), spans.len() * dim * element.size());
            return Self {
                element,
                values,
                layout: Layout::Dense(dim),
            };
        }
        Self {
            element,
            values,
            layout: Layout::Ragged(spans.into()),
        }
    }

    fn into_bytes(self) -> Self {
        let size = self.element.size();
        let widen = |span: &Span| Span {
            start: span.start * size,
            len: span.len * size,
        };
        let layout = match self.layout {
            Layout::Dense(dim) => Layout::Dense(dim * size),
            Layout::Ragged(spans) => Layout::Ragged(spans.iter().map(widen).collect()),
        };
        Self {
            element: Element::U8,
            values: self.values,
            layout,
        }
    }

    /// One vector for each row of the array.
    pub fn vectors(&self) -> Vectors<'_> {
        let values = Values::from_bytes(self.element, &self.values);
        match &self.layout {
            Layout::Dense(dim) => Vectors::dense(values, *dim),
            Layout::Ragged(spans) => Vectors::ragged(values, spans),
        }
    }

    /// The bytes of memory that the rows keep alive, not counting the rest of a sliced array.
    pub fn size(&self) -> usize {
        self.values.len()
            + match &self.layout {
                Layout::Dense(_) => 0,
                Layout::Ragged(spans) => size_of_val(&**spans),
            }
    }
}

/// The memory of a list's items.
fn stored(items: &ArrayRef) -> Result<(Element, Buffer)> {
    let (data_type, element) = stored_type(items.data_type())
        .ok_or_else(|| internal_datafusion_err!("a vector cannot hold {}", items.data_type()))?;
    let (items, size) = (cast(items, &data_type)?.to_data(), element.size());
    Ok((
        element,
        items.buffers()[0].slice_with_length(items.offset() * size, items.len() * size),
    ))
}

fn between<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>) -> Vec<Span> {
    let span = |(start, len): (&O, usize)| Span {
        start: start.as_usize(),
        len,
    };
    offsets.iter().zip(offsets.lengths()).map(span).collect()
}
