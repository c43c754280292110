//! The types that have percentiles, to and from the engine's 64-bit words.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayData, ArrayRef, AsArray, ListArray, make_array};
use datafusion::arrow::buffer::{Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type};
use datafusion::common::{exec_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion_cuda_kernels::digest::Domain;

/// Decimals of up to this many digits fit one word.
const WORD_DIGITS: u8 = 18;

/// The type of a digest's values and percentiles.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct ValueType {
    pub data_type: DataType,
    pub domain: Domain,
}

impl ValueType {
    /// The type that values of `data_type` are read as: integers become Float64.
    pub fn of(function: &str, data_type: &DataType) -> Result<Self> {
        use DataType::*;
        let domain = match data_type {
            Dictionary(_, values) => return Self::of(function, values),
            _ if data_type.is_integer() || data_type.is_null() => {
                return Self::of(function, &Float64);
            }
            Float16 | Float32 | Float64 => Domain::Float,
            Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..) | Duration(_) => {
                Domain::Integer64
            }
            Decimal32(..) | Decimal64(..) | Decimal128(..=WORD_DIGITS, _) => Domain::Integer64,
            Decimal128(..) => Domain::Integer128,
            Decimal256(..) => Domain::Integer256,
            _ if data_type.is_string() => {
                return plan_err!(
                    "{function} does not support the type {data_type}: convert text with CAST or TRY_CAST. \
                     A file's column is text if a value is not a plain number, such as NA or 1,5"
                );
            }
            _ => {
                return plan_err!(
                    "{function} does not support the type {data_type}: use a float, an integer, \
                     a decimal, a date, a time, a timestamp or a duration"
                );
            }
        };
        let data_type = data_type.clone();
        Ok(Self { data_type, domain })
    }

    /// What the integer 1 in a word stands for, inverted.
    pub fn unit(&self) -> f64 {
        use DataType::*;
        match self.data_type {
            Decimal32(_, scale)
            | Decimal64(_, scale)
            | Decimal128(_, scale)
            | Decimal256(_, scale) => 10f64.powi(scale.into()),
            _ => 1.0,
        }
    }

    /// The words of every slot, NULL or not. Most types are read in place.
    pub fn to_words(&self, array: &dyn Array) -> Result<ScalarBuffer<u64>> {
        if let Some(floats) = array.as_primitive_opt::<Float64Type>() {
            return Ok(floats.values().inner().clone().into());
        }
        let data = cast(array, self.stored_type())?.to_data();
        let width = self.stored_width();
        let bytes = data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width);
        Ok(match (self.domain, width) {
            (Domain::Integer64, 4) => bytes
                .typed_data::<i32>()
                .iter()
                .map(|&value| value as u64)
                .collect(),
            (Domain::Integer64, 16) => {
                let narrow = |(index, &value): (usize, &i128)| match i64::try_from(value) {
                    Err(_) if data.is_valid(index) => Err(exec_datafusion_err!(
                        "a value has more digits than its type {}",
                        self.data_type
                    )),
                    _ => Ok(value as u64),
                };
                let values = bytes.typed_data().iter().enumerate();
                values.map(narrow).collect::<Result<Vec<_>>>()?.into()
            }
            _ => bytes.into(),
        })
    }

    pub fn to_array(&self, words: Vec<u64>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let len = words.len() / self.domain.words();
        let bytes: Buffer = match (self.domain, self.stored_width()) {
            (Domain::Integer64, 4) => words.into_iter().map(|word| word as i32).collect(),
            (Domain::Integer64, 16) => words
                .into_iter()
                .map(|word| i128::from(word as i64))
                .collect(),
            _ => words.into(),
        };
        let builder = ArrayData::builder(self.stored_type().clone())
            .len(len)
            .nulls(nulls);
        let array = make_array(builder.add_buffer(bytes).align_buffers(true).build()?);
        Ok(cast(&array, &self.data_type)?)
    }

    /// The type of one percentile, or of a list of them.
    pub fn result_type(&self, is_list: bool) -> DataType {
        match is_list {
            true => DataType::new_list(self.data_type.clone(), true),
            false => self.data_type.clone(),
        }
    }

    fn stored_type(&self) -> &DataType {
        match self.domain {
            Domain::Float => &DataType::Float64,
            _ => &self.data_type,
        }
    }

    fn stored_width(&self) -> usize {
        self.stored_type().primitive_width().unwrap_or(8)
    }
}

/// Cuts `values` into lists of the given lengths.
pub(super) fn lists(
    values: ArrayRef,
    lengths: &[usize],
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    if i32::try_from(values.len()).is_err() {
        let cause =
            "values are too many for one batch of lists: use more partitions or fewer centroids";
        return Err(exec_datafusion_err!("{} {cause}", values.len()));
    }
    let field = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    let offsets = OffsetBuffer::from_lengths(lengths.iter().copied());
    Ok(Arc::new(ListArray::try_new(field, offsets, values, nulls)?))
}

/// The element type of any kind of list.
pub(super) fn element_type(data_type: &DataType) -> Option<&DataType> {
    crate::vector::list_item(data_type).map(|item| item.data_type())
}
