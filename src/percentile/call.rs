//! One call of an aggregate: its arguments checked, and its results made into Arrow.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, LargeListArray, NullBufferBuilder, UInt64Array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Float64Type, UInt64Type};
use datafusion::common::cast::as_large_list_array;
use datafusion::common::{ScalarValue, internal_err, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion_cuda_kernels::digest::{CENTROIDS, DEFAULT_CENTROIDS, Output, Spec, State, States};

use super::stored::{self, DigestWriter};
use super::value::{ValueType, element_type, lists};
use crate::execution::kernel_error;

/// The shape of an aggregate's arguments: a value, then a weight, p and centroids where it has them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum Kind {
    Percentile,
    WeightedPercentile,
    Digest,
    WeightedDigest,
    Merge,
    /// Only as the rewrite of DataFusion's `approx_median`.
    Median,
}

impl Kind {
    pub const REGISTERED: [Self; 5] = [
        Self::Percentile,
        Self::WeightedPercentile,
        Self::Digest,
        Self::WeightedDigest,
        Self::Merge,
    ];

    /// How it is called.
    pub fn syntax(self) -> &'static str {
        match self {
            Self::Percentile => "approx_percentile(x, p [, centroids])",
            Self::WeightedPercentile => "approx_percentile_weighted(x, weight, p [, centroids])",
            Self::Digest => "tdigest(x [, centroids])",
            Self::WeightedDigest => "tdigest_weighted(x, weight [, centroids])",
            Self::Merge => "tdigest_merge(digest)",
            Self::Median => "approx_median(x)",
        }
    }

    pub fn name(self) -> &'static str {
        self.syntax().split('(').next().unwrap_or_default()
    }

    pub fn is_weighted(self) -> bool {
        matches!(self, Self::WeightedPercentile | Self::WeightedDigest)
    }

    fn takes_fractions(self) -> bool {
        matches!(self, Self::Percentile | Self::WeightedPercentile)
    }

    /// How many arguments vary by row. The rest are constants.
    pub fn columns(self) -> usize {
        1 + usize::from(self.is_weighted())
    }

    /// The types that the arguments are cast to.
    pub fn coerce(self, types: &[DataType]) -> Result<Vec<DataType>> {
        let name = self.name();
        let needed = self.columns() + usize::from(self.takes_fractions());
        let optional = usize::from(!matches!(self, Self::Merge | Self::Median));
        if !(needed..=needed + optional).contains(&types.len()) {
            return plan_err!(
                "{name} was given {} arguments: call it as {}",
                types.len(),
                self.syntax()
            );
        }
        let value = self.value_type(&types[0])?;
        let mut coerced = vec![if self == Self::Merge {
            types[0].clone()
        } else {
            value.data_type
        }];
        if self.is_weighted() {
            let weight = match &types[1] {
                DataType::Dictionary(_, values) => values,
                plain => plain,
            };
            coerced.push(match weight {
                weight if weight.is_unsigned_integer() => DataType::UInt64,
                weight if weight.is_integer() || weight.is_null() => DataType::Int64,
                weight if weight.is_numeric() => DataType::Float64,
                weight => {
                    return plan_err!("{name} needs a numeric weight, but was given {weight}");
                }
            });
        }
        if self.takes_fractions() {
            coerced.push(coerce_fractions(name, &types[needed - 1])?);
        }
        match types.get(needed) {
            Some(centroids) if centroids.is_integer() || centroids.is_null() => {
                coerced.push(DataType::Int64)
            }
            Some(other) => return Err(bad_centroids(name, other)),
            None => {}
        }
        Ok(coerced)
    }

    pub fn return_type(self, types: &[DataType]) -> Result<DataType> {
        let types = self.coerce(types)?;
        let value = self.value_type(&types[0])?;
        Ok(match self {
            Self::Digest | Self::WeightedDigest | Self::Merge => stored::digest_type(&value),
            _ => value.result_type(types.get(self.columns()).and_then(element_type).is_some()),
        })
    }

    fn value_type(self, first: &DataType) -> Result<ValueType> {
        match self {
            Self::Merge => stored::value_type(self.name(), first),
            _ => ValueType::of(self.name(), first),
        }
    }
}

/// The type that p is cast to.
pub(super) fn coerce_fractions(function: &str, given: &DataType) -> Result<DataType> {
    let element = element_type(given);
    match element.unwrap_or(given) {
        number if !(number.is_numeric() || number.is_null()) => {
            plan_err!(
                "{function} needs p to be a number from 0 to 1 or a list of them, but was given {given}"
            )
        }
        _ if element.is_some() => Ok(DataType::new_list(DataType::Float64, true)),
        _ => Ok(DataType::Float64),
    }
}

pub(super) fn check_fraction(function: &str, fraction: Option<f64>) -> Result<f64> {
    match fraction {
        Some(fraction) if (0.0..=1.0).contains(&fraction) => Ok(fraction),
        Some(fraction) => {
            plan_err!("{function} needs p to be from 0 to 1, but was given {fraction}")
        }
        None => plan_err!("{function} needs p to be from 0 to 1, but was given NULL"),
    }
}

/// The fractions of a constant p, which is one number or a list.
pub(super) fn constant_fractions(function: &str, p: &ScalarValue) -> Result<Vec<f64>> {
    let array = cast(&p.to_array()?, &coerce_fractions(function, &p.data_type())?)?;
    let numbers = match array.as_list_opt::<i32>() {
        Some(list) if list.is_null(0) => return check_fraction(function, None).map(|_| vec![]),
        Some(list) => list.value(0),
        None => array,
    };
    let numbers = numbers.as_primitive::<Float64Type>().iter();
    numbers
        .map(|fraction| check_fraction(function, fraction))
        .collect()
}

fn bad_centroids(
    function: &str,
    given: impl std::fmt::Display,
) -> datafusion::error::DataFusionError {
    let (least, most) = CENTROIDS.into_inner();
    plan_datafusion_err!(
        "{function} needs centroids to be an integer from {least} to {most}, but was given {given}"
    )
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Call {
    pub kind: Kind,
    pub value: ValueType,
    pub spec: Spec,
    is_list: bool,
}

impl Call {
    /// From the type of the first argument and the constants. `descending` counts p from the top.
    pub fn new(
        kind: Kind,
        first: &DataType,
        constants: &[ScalarValue],
        descending: bool,
    ) -> Result<Self> {
        let (name, mut constants) = (kind.name(), constants.iter());
        let p = kind.takes_fractions().then(|| constants.next()).flatten();
        let output = match p {
            Some(p) => {
                // In doubles 1 - 0.7 is over 0.3, and would reach past a row.
                let from_top = |fraction: f64| (1e15 - 1e15 * fraction) / 1e15;
                let ascending = |fraction| {
                    if descending {
                        from_top(fraction)
                    } else {
                        fraction
                    }
                };
                Output::Percentiles(
                    constant_fractions(name, p)?
                        .into_iter()
                        .map(ascending)
                        .collect(),
                )
            }
            None if kind == Kind::Median => Output::Percentiles(vec![0.5]),
            None => Output::Digest,
        };
        let centroids = match constants.next() {
            None => DEFAULT_CENTROIDS,
            Some(given) => match given.cast_to(&DataType::UInt32) {
                Ok(ScalarValue::UInt32(Some(count))) if CENTROIDS.contains(&count) => count,
                _ => return Err(bad_centroids(name, given)),
            },
        };
        let value = kind.value_type(first)?;
        let (domain, weighted) = (value.domain, kind.is_weighted());
        Ok(Self {
            kind,
            value,
            spec: Spec {
                domain,
                weighted,
                centroids,
                output,
            },
            is_list: p.is_some_and(|p| element_type(&p.data_type()).is_some()),
        })
    }

    /// The results of finished groups.
    pub fn results(&self, states: &States) -> Result<ArrayRef> {
        let parse =
            |group| State::parse(self.value.domain, states.get(group)).map_err(kernel_error);
        let Output::Percentiles(fractions) = &self.spec.output else {
            let mut writer = DigestWriter::new(&self.value);
            for group in 0..states.groups() {
                match parse(group)? {
                    State::Parts { digests, .. } => writer.push(digests.first()),
                    _ => writer.push(None),
                }
            }
            return writer.finish();
        };
        let mut words = Vec::with_capacity(states.words.len());
        let (mut nulls, mut lengths) = (NullBufferBuilder::new(states.groups()), Vec::new());
        for group in 0..states.groups() {
            let state = parse(group)?;
            match state {
                State::Answer(values) => words.extend_from_slice(values),
                State::Empty if self.is_list => {}
                State::Empty => words.resize(words.len() + self.value.domain.words(), 0),
                State::Parts { .. } => {
                    return internal_err!("a group of {} is unfinished", self.kind.name());
                }
            }
            let is_valid = matches!(state, State::Answer(_));
            nulls.append(is_valid);
            lengths.extend(
                self.is_list
                    .then_some(usize::from(is_valid) * fractions.len()),
            );
        }
        match self.is_list {
            true => lists(self.value.to_array(words, None)?, &lengths, nulls.finish()),
            false => self.value.to_array(words, nulls.finish()),
        }
    }

    pub fn result(&self, states: &States) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.results(states)?, 0)
    }
}

pub(super) fn state_type() -> DataType {
    DataType::new_large_list(DataType::UInt64, true)
}

pub(super) fn state_column(states: States) -> ArrayRef {
    let field = Arc::new(Field::new_list_field(DataType::UInt64, true));
    let (offsets, words) = (
        OffsetBuffer::new(states.offsets.into()),
        UInt64Array::from(states.words),
    );
    Arc::new(LargeListArray::new(field, offsets, Arc::new(words), None))
}

pub(super) fn state_scalar(states: States) -> Vec<ScalarValue> {
    vec![ScalarValue::LargeList(Arc::new(
        state_column(states).as_list().clone(),
    ))]
}

/// The state in each row of a column.
pub(super) fn states_in(column: &dyn Array) -> Result<impl Iterator<Item = &[u64]>> {
    let lists = as_large_list_array(column)?;
    let Some(words) = lists.values().as_primitive_opt::<UInt64Type>() else {
        return internal_err!("a percentile's state has the type {}", column.data_type());
    };
    let state = |ends: &[i64]| &words.values()[ends[0] as usize..ends[1] as usize];
    Ok(lists.value_offsets().windows(2).map(state))
}
