//! A batch of an aggregate's arguments, less the rows that do not count.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use datafusion::arrow::buffer::{BooleanBuffer, ScalarBuffer};
use datafusion::arrow::compute::{FilterBuilder, cast};
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion_cuda_kernels::digest::{Collector, Digest, Rows, States};

use super::call::{Call, Kind};
use super::stored::DigestReader;
use crate::execution::kernel_error;

pub(super) struct Input {
    len: usize,
    /// Which rows count, unless all do.
    kept: Option<BooleanBuffer>,
    content: Content,
}

pub(super) enum Content {
    Values(Values),
    Digests(Vec<Digest>),
}

pub(super) struct Values {
    words: ScalarBuffer<u64>,
    weights: Option<ScalarBuffer<u64>>,
}

impl Values {
    pub fn rows(&self) -> Rows<'_> {
        Rows {
            values: &self.words,
            weights: self.weights.as_deref(),
        }
    }
}

impl Input {
    /// Drops the rows that the filter does not pass, that hold a NULL, or that weigh nothing.
    pub fn new(call: &Call, arguments: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Self> {
        let (columns, len) = (&arguments[..call.kind.columns()], arguments[0].len());
        let nulls = columns
            .iter()
            .map(Array::logical_nulls)
            .chain(filter.map(Array::logical_nulls));
        let masks = nulls
            .flatten()
            .map(|nulls| nulls.into_inner())
            .chain(filter.map(|filter| filter.values().clone()));
        let mut kept = masks.reduce(|a, b| &a & &b);

        let mut weights = columns
            .get(1)
            .map(|weights| repeat_counts(weights, kept.as_ref()))
            .transpose()?;
        if let Some(weights) = &weights {
            let counts = BooleanBuffer::collect_bool(len, |row| weights[row] > 0);
            kept = Some(kept.map_or(counts.clone(), |kept| &kept & &counts));
        }
        let kept = kept.filter(|kept| kept.count_set_bits() < len);

        let content = if call.kind == Kind::Merge {
            let reader = DigestReader::new(&call.value, &columns[0])?;
            let rows = (0..len).filter(|&row| kept.as_ref().is_none_or(|kept| kept.value(row)));
            Content::Digests(
                rows.filter_map(|row| reader.get(row).transpose())
                    .collect::<Result<_>>()?,
            )
        } else {
            let words = match &kept {
                None => call.value.to_words(&columns[0])?,
                Some(kept) if call.value.domain.words() == 1 => {
                    compact(&call.value.to_words(&columns[0])?, kept).into()
                }
                Some(kept) => call.value.to_words(&select(&columns[0], kept)?)?,
            };
            if let (Some(weights), Some(kept)) = (&mut weights, &kept) {
                *weights = compact(weights, kept).into();
            }
            Content::Values(Values { words, weights })
        };
        Ok(Self { len, kept, content })
    }

    pub fn into_content(self) -> Content {
        self.content
    }

    /// The rows that were dropped.
    pub fn dropped(&self) -> Option<BooleanBuffer> {
        self.kept.as_ref().map(|kept| !kept)
    }

    /// Hands the rows over. `ids` has the group of every row of the batch, if there are groups.
    pub fn push(self, collector: &mut Collector, ids: &[u32], groups: usize) -> Result<()> {
        let kept_ids: Option<Vec<u32>> = match &self.kept {
            Some(kept) if !ids.is_empty() => Some(compact(ids, kept)),
            _ => None,
        };
        let ids = kept_ids.as_deref().unwrap_or(ids);
        match self.content {
            Content::Values(values) => collector.push(values.rows(), ids, groups),
            Content::Digests(digests) => {
                let ids = ids.iter().copied().chain(std::iter::repeat(0));
                collector.push_digests(ids.zip(digests).collect(), groups)
            }
        }
        .map_err(kernel_error)
    }

    /// The state of each row of the batch as a group of its own.
    pub fn into_states(self, call: &Call) -> States {
        let present =
            (0..self.len).map(|row| self.kept.as_ref().is_none_or(|kept| kept.value(row)));
        match &self.content {
            Content::Values(values) => {
                Collector::states_of_rows(&call.spec, values.rows(), present)
            }
            Content::Digests(digests) => {
                let (mut states, mut digests) =
                    (States::with_capacity(self.len, 0), digests.iter());
                present.for_each(|is_present| {
                    states.push_digests(is_present.then(|| digests.next()).flatten())
                });
                states
            }
        }
    }
}

pub(super) fn select(array: &dyn Array, mask: &BooleanBuffer) -> Result<ArrayRef> {
    Ok(FilterBuilder::new(&BooleanArray::new(mask.clone(), None))
        .build()
        .filter(array)?)
}

/// The values that are `kept`. Arrow's filter branches on each run, which is slow for scattered NULLs.
fn compact<T: Copy + Default>(values: &[T], kept: &BooleanBuffer) -> Vec<T> {
    let mut compacted = Vec::with_capacity(kept.count_set_bits());
    let mut block = [T::default(); 64];
    for (values, mut bits) in values.chunks(64).zip(kept.bit_chunks().iter_padded()) {
        let count = bits.count_ones() as usize;
        for slot in &mut block[..count] {
            *slot = values[bits.trailing_zeros() as usize];
            bits &= bits - 1;
        }
        compacted.extend_from_slice(&block[..count]);
    }
    compacted
}

/// Each weight as a count. Only the rows that are `kept` are checked.
fn repeat_counts(weights: &dyn Array, kept: Option<&BooleanBuffer>) -> Result<ScalarBuffer<u64>> {
    let is_kept = |row: &usize| kept.is_none_or(|kept| kept.value(*row));
    let refuse = |weight: &dyn std::fmt::Display| {
        exec_err!(
            "a weighted percentile or digest needs each weight to be a whole number from 0 up, but was given {weight}"
        )
    };
    if let Some(weights) = weights.as_primitive_opt::<UInt64Type>() {
        return Ok(weights.values().clone());
    }
    if let Some(weights) = weights.as_primitive_opt::<Int64Type>() {
        let weights = weights.values();
        return match (0..weights.len())
            .filter(|&row| weights[row] < 0)
            .find(is_kept)
        {
            Some(row) => refuse(&weights[row]),
            None => Ok(weights.inner().clone().into()),
        };
    }
    let weights = cast(weights, &DataType::Float64)?;
    let weights = weights.as_primitive::<Float64Type>().values();
    let counts: ScalarBuffer<u64> = weights.iter().map(|&weight| weight as u64).collect();
    match (0..weights.len())
        .filter(|&row| counts[row] as f64 != weights[row])
        .find(is_kept)
    {
        Some(row) => refuse(&weights[row]),
        None => Ok(counts),
    }
}
