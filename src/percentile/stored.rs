//! A digest as a value: a plain Arrow struct. docs/percentiles.md describes the format.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, Int32Array, Int64Array, LargeListArray,
    NullBufferBuilder, StructArray,
};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Fields};
use datafusion::common::{exec_datafusion_err, exec_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion_cuda_kernels::digest::{Digest, Entry};

use super::value::{ValueType, element_type, lists};
use crate::execution::kernel_error;
use crate::vector::cast_items;

const VERSION: i32 = 1;
const NAMES: [&str; 6] = [
    "version",
    "centroids",
    "values",
    "counts",
    "gap_counts",
    "gap_centres",
];

fn fields(value: &ValueType) -> Fields {
    use DataType::{Float64, Int32, Int64};
    let list = |element| DataType::new_list(element, true);
    let types = [
        Int32,
        Int32,
        list(value.data_type.clone()),
        list(Int64),
        list(Int64),
        list(Float64),
    ];
    let field = |(name, data_type)| Field::new(name, data_type, true);
    NAMES.into_iter().zip(types).map(field).collect()
}

pub(super) fn digest_type(value: &ValueType) -> DataType {
    DataType::Struct(fields(value))
}

/// The type of a digest's values. Other programs change list layouts and integer widths when they
/// save a struct, so only the fields' names and kinds must match.
pub(super) fn value_type(function: &str, digest: &DataType) -> Result<ValueType> {
    if digest.is_null() {
        return ValueType::of(function, digest);
    }
    if let DataType::Struct(fields) = digest
        && let [Some(version), Some(centroids), lists @ ..] =
            NAMES.map(|name| Some(fields.find(name)?.1.data_type()))
        && let [Some(values), Some(counts), Some(gaps), Some(centres)] =
            lists.map(|list| element_type(list?))
        && [version, centroids, counts, gaps]
            .iter()
            .all(|count| count.is_integer() || count.is_null())
        && (centres.is_numeric() || centres.is_null())
    {
        return ValueType::of(function, values);
    }
    plan_err!(
        "{function} needs a digest, as tdigest makes it (a struct of {}), but was given {digest}",
        NAMES.join(", ")
    )
}

/// Builds a column of digests.
pub(super) struct DigestWriter<'a> {
    value: &'a ValueType,
    nulls: NullBufferBuilder,
    centroids: Vec<i32>,
    lengths: Vec<usize>,
    values: Vec<u64>,
    counts: Vec<i64>,
    gap_counts: Vec<i64>,
    gap_centres: Vec<f64>,
}

impl<'a> DigestWriter<'a> {
    pub fn new(value: &'a ValueType) -> Self {
        Self {
            value,
            nulls: NullBufferBuilder::new(0),
            centroids: Vec::new(),
            lengths: Vec::new(),
            values: Vec::new(),
            counts: Vec::new(),
            gap_counts: Vec::new(),
            gap_centres: Vec::new(),
        }
    }

    pub fn push(&mut self, digest: Option<&Digest>) {
        let start = self.counts.len();
        if let Some(digest) = digest {
            digest.write_values(&mut self.values);
            for entry in digest.entries() {
                self.counts.push(entry.count as i64);
                self.gap_counts.push(entry.gap_count as i64);
                self.gap_centres.push(entry.gap_centre);
            }
        }
        self.nulls.append(digest.is_some());
        self.centroids
            .push(digest.map_or(0, Digest::centroids) as i32);
        self.lengths.push(self.counts.len() - start);
    }

    pub fn finish(mut self) -> Result<ArrayRef> {
        let list = |values| lists(values, &self.lengths, None);
        let columns: Vec<ArrayRef> = vec![
            Arc::new(Int32Array::from_value(VERSION, self.lengths.len())),
            Arc::new(Int32Array::from(self.centroids)),
            list(self.value.to_array(self.values, None)?)?,
            list(Arc::new(Int64Array::from(self.counts)))?,
            list(Arc::new(Int64Array::from(self.gap_counts)))?,
            list(Arc::new(Float64Array::from(self.gap_centres)))?,
        ];
        Ok(Arc::new(StructArray::try_new(
            fields(self.value),
            columns,
            self.nulls.finish(),
        )?))
    }
}

/// Reads and checks a column of digests.
pub(super) struct DigestReader {
    value: ValueType,
    digests: StructArray,
    versions: Int64Array,
    centroids: Int64Array,
    lists: [LargeListArray; 4],
    values: ScalarBuffer<u64>,
    counts: Int64Array,
    gap_counts: Int64Array,
    gap_centres: Float64Array,
}

impl DigestReader {
    /// The column's type must have passed [`value_type`].
    pub fn new(value: &ValueType, column: &dyn Array) -> Result<Self> {
        let digests = match column.as_struct_opt() {
            Some(digests) => digests.clone(),
            None => StructArray::new_null(fields(value), column.len()),
        };
        let field = |index: usize| {
            (digests.column_by_name(NAMES[index])).ok_or_else(|| malformed("it lacks a field"))
        };
        let read = |index, data_type| Ok::<_, DataFusionError>(cast(field(index)?, data_type)?);
        let list = |index, element| cast_items(field(index)?, element);
        let lists = [
            list(2, &value.data_type)?,
            list(3, &DataType::Int64)?,
            list(4, &DataType::Int64)?,
            list(5, &DataType::Float64)?,
        ];
        Ok(Self {
            value: value.clone(),
            versions: read(0, &DataType::Int64)?.as_primitive().clone(),
            centroids: read(1, &DataType::Int64)?.as_primitive().clone(),
            values: value.to_words(lists[0].values())?,
            counts: lists[1].values().as_primitive().clone(),
            gap_counts: lists[2].values().as_primitive().clone(),
            gap_centres: lists[3].values().as_primitive().clone(),
            lists,
            digests,
        })
    }

    pub fn get(&self, row: usize) -> Result<Option<Digest>> {
        if self.digests.is_null(row) {
            return Ok(None);
        }
        let version = self.versions.value(row);
        if self.versions.is_valid(row) && version != i64::from(VERSION) {
            return exec_err!(
                "the digest has format version {version}, but this release reads only version {VERSION}"
            );
        }
        let len = self.lists[0].value_length(row) as usize;
        let starts = self
            .lists
            .each_ref()
            .map(|list| list.value_offsets()[row] as usize);
        if self
            .lists
            .iter()
            .any(|list| list.value_length(row) as usize != len)
        {
            return Err(malformed("its lists differ in length"));
        }
        let has_null = |(list, &start): (&LargeListArray, &usize)| {
            let nulls = list.values().nulls();
            list.is_null(row) || nulls.is_some_and(|nulls| nulls.slice(start, len).null_count() > 0)
        };
        if self.versions.is_null(row)
            || self.centroids.is_null(row)
            || self.lists.iter().zip(&starts).any(has_null)
        {
            return Err(malformed("it holds a NULL"));
        }
        let counts = &self.counts.values()[starts[1]..][..len];
        let gap_counts = &self.gap_counts.values()[starts[2]..][..len];
        if counts.iter().chain(gap_counts).any(|&count| count < 0) {
            return Err(malformed("a count is negative"));
        }
        let entries = (0..len).map(|index| Entry {
            count: counts[index] as u64,
            gap_count: gap_counts[index] as u64,
            gap_centre: self.gap_centres.value(starts[3] + index),
        });
        let (domain, words) = (self.value.domain, self.value.domain.words());
        let values = &self.values[starts[0] * words..][..len * words];
        let digest = Digest::from_entries(domain, self.centroids.value(row), values, entries);
        digest.map(Some).map_err(kernel_error)
    }
}

fn malformed(cause: &str) -> DataFusionError {
    exec_datafusion_err!("malformed digest: {cause}")
}
