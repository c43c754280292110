//! A struct or a list of features, as columns of floats in which NaN is a missing value.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Float32Array, LargeListArray, PrimitiveArray, StringViewArray,
    StructArray, UInt64Array,
};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::{cast, is_null, nullif, take};
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Field, FieldRef, Float32Type, Float64Type,
};
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion_cuda_kernels::vectors::Values;
use hashbrown::HashMap;

use crate::vector::list_item;

const MOST_FEATURES: usize = 100_000;

pub(super) fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        _ => data_type.is_string(),
    }
}

pub(super) fn is_number(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_number(values),
        _ => data_type.is_numeric() || matches!(data_type, DataType::Boolean | DataType::Null),
    }
}

/// The narrower float that holds a type's values.
pub(super) fn float_type(data_type: &DataType) -> DataType {
    match data_type.primitive_width() {
        _ if matches!(
            data_type,
            DataType::Float32 | DataType::Boolean | DataType::Null
        ) =>
        {
            DataType::Float32
        }
        Some(1 | 2) => DataType::Float32,
        _ => DataType::Float64,
    }
}

/// Checks the type of the features, and gives the type that they are cast to.
pub(super) fn coerce(function: &str, features: &DataType) -> Result<DataType> {
    match (features, list_item(features)) {
        (DataType::Struct(fields), _) if !fields.is_empty() => {
            let mut names = HashSet::new();
            for field in fields {
                let (name, data_type) = (field.name(), field.data_type());
                if !is_number(data_type) && !is_text(data_type) {
                    return plan_err!(
                        "{function}: the feature '{name}' is {data_type}; cast it to a number or to text"
                    );
                } else if name.is_empty() || !names.insert(name) {
                    return plan_err!(
                        "{function}: each feature needs a name of its own, but one is '{name}'"
                    );
                }
            }
            // A group's batches are joined, and narrow keys may not reach all the values of several dictionaries.
            let widen = |field: &FieldRef| match field.data_type() {
                DataType::Dictionary(_, values) => Field::clone(field)
                    .with_data_type(DataType::Dictionary(DataType::Int32.into(), values.clone()))
                    .into(),
                _ => Arc::clone(field),
            };
            Ok(DataType::Struct(fields.iter().map(widen).collect()))
        }
        // Casting the items would cast, for each slice of a table, those of all its rows.
        (_, Some(item)) if is_number(item.data_type()) => {
            Ok(DataType::new_large_list(item.data_type().clone(), true))
        }
        _ => plan_err!(
            "{function} needs features as a struct, such as {{km: km}}, or a list of numbers, but was given {features}"
        ),
    }
}

/// The name of each feature, as LightGBM names those of a list.
pub(super) fn names(features: &DataType, count: usize) -> Vec<String> {
    match features {
        DataType::Struct(fields) => fields.iter().map(|field| field.name().clone()).collect(),
        _ => (0..count).map(|index| format!("Column_{index}")).collect(),
    }
}

/// How many features the first row that is not NULL has.
pub(super) fn count(features: &dyn Array) -> Option<usize> {
    match features.as_list_opt::<i64>() {
        Some(lists) => lists.iter().flatten().next().map(|list| list.len()),
        None => features
            .as_struct_opt()
            .map(|features| features.num_columns()),
    }
}

/// A column for each of `count` features. Where the struct or list is NULL, so is each.
pub(super) fn columns(function: &str, features: &dyn Array, count: usize) -> Result<Vec<ArrayRef>> {
    if !(1..=MOST_FEATURES).contains(&count) {
        return exec_err!(
            "{function} takes from 1 to {MOST_FEATURES} features, but was given {count}"
        );
    } else if let Some(lists) = features.as_list_opt::<i64>() {
        return transpose(function, lists, count);
    }
    let columns = features.as_struct().columns();
    if features.null_count() == 0 {
        return Ok(columns.to_vec());
    }
    let absent = is_null(features)?;
    columns
        .iter()
        .map(|column| Ok(nullif(column, &absent)?))
        .collect()
}

fn transpose(function: &str, lists: &LargeListArray, count: usize) -> Result<Vec<ArrayRef>> {
    let mut lengths = (0..lists.len())
        .filter(|&row| lists.is_valid(row))
        .map(|row| lists.value_length(row) as usize);
    if let Some(other) = lengths.find(|&length| length != count) {
        return exec_err!("{function} needs {count} features in every list, but one has {other}");
    }
    let column = |feature: usize| {
        let places = lists.offsets()[..lists.len()]
            .iter()
            .map(|&start| (start as usize + feature) as u64);
        Ok(take(
            lists.values(),
            &UInt64Array::new(places.collect(), lists.nulls().cloned()),
            None,
        )?)
    };
    (0..count).map(column).collect()
}

/// Float32 or Float64, with NaN for NULL. Such a column without NULLs is not copied.
pub(super) fn to_floats(column: &dyn Array) -> Result<ArrayRef> {
    fn fill<T: ArrowPrimitiveType>(
        column: &dyn Array,
        nulls: &NullBuffer,
        nan: T::Native,
    ) -> ArrayRef {
        let values = column.as_primitive::<T>().values().iter().zip(nulls);
        Arc::new(PrimitiveArray::<T>::from_iter_values(
            values.map(|(&value, is_valid)| if is_valid { value } else { nan }),
        ))
    }
    let floats = cast(column, &float_type(column.data_type()))?;
    Ok(
        match floats.nulls().filter(|nulls| nulls.null_count() > 0) {
            Some(nulls) if *floats.data_type() == DataType::Float32 => {
                fill::<Float32Type>(&floats, nulls, f32::NAN)
            }
            Some(nulls) => fill::<Float64Type>(&floats, nulls, f64::NAN),
            None => floats,
        },
    )
}

/// A view of a column from [`to_floats`] or [`Codes::encode`].
pub(super) fn view(floats: &ArrayRef) -> Values<'_> {
    match floats.as_primitive_opt::<Float32Type>() {
        Some(floats) => Values::F32(floats.values()),
        None => Values::F64(floats.as_primitive::<Float64Type>().values()),
    }
}

/// The code of each category of one feature.
pub(super) struct Codes {
    texts: HashMap<String, f32>,
    /// The categories that spell a number, by its bits. pandas makes floats of integers that have a NULL among them.
    numbers: HashMap<u64, f32>,
}

impl Codes {
    pub fn new(categories: &[String]) -> Self {
        let codes = || (categories.iter().enumerate()).map(|(code, text)| (text, code as f32));
        Self {
            texts: codes().map(|(text, code)| (text.clone(), code)).collect(),
            numbers: (codes().rev())
                .filter_map(|(text, code)| Some((number_in(text)?, code)))
                .collect(),
        }
    }

    /// Any other value is missing.
    pub fn encode(&self, column: &dyn Array) -> Result<ArrayRef> {
        let has_numbers = is_number(column.data_type());
        let number = |text| self.numbers.get(&number_in(text)?);
        let code = |text| (self.texts.get(text)).or_else(|| has_numbers.then(|| number(text))?);
        let texts = to_texts(column)?;
        let codes = texts
            .iter()
            .map(|text| *text.and_then(code).unwrap_or(&f32::NAN));
        Ok(Arc::new(Float32Array::from_iter_values(codes)))
    }
}

/// The bits of the number that a text spells, unless doubles cannot tell it from the next integer.
fn number_in(text: &str) -> Option<u64> {
    let number: f64 = text.parse().ok()?;
    (number.abs() < 2f64.powi(53)).then(|| (number + 0.0).to_bits())
}

/// A cast, even to the same type, would copy the list of a view's buffers, which all the groups of a batch share.
fn to_texts(column: &dyn Array) -> Result<StringViewArray> {
    Ok(match column.as_string_view_opt() {
        Some(texts) => texts.clone(),
        None => cast(column, &DataType::Utf8View)?.as_string_view().clone(),
    })
}

/// The memory of a struct's own rows.
pub(super) fn size(features: &StructArray) -> Result<usize> {
    let size = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(texts) => Ok(size_of_val(&texts.views()[..]) + texts.total_buffer_bytes_used()),
        None => Ok(column.to_data().get_slice_memory_size()?),
    };
    features.columns().iter().map(size).sum()
}

/// The `most` commonest texts of the columns. Of equally common ones, the lesser come first.
pub(super) fn commonest<'a>(
    columns: impl Iterator<Item = &'a ArrayRef>,
    most: usize,
) -> Result<Vec<String>> {
    let mut counts: HashMap<String, usize> = HashMap::new();
    for column in columns {
        to_texts(column)?
            .iter()
            .flatten()
            .for_each(|text| *counts.entry_ref(text).or_default() += 1);
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    Ok(counts
        .into_iter()
        .take(most)
        .map(|(text, _)| text)
        .collect())
}
