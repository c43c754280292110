//! The scalar functions of digests.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Float64Array, Int64Array, NullBufferBuilder,
};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::{ScalarValue, internal_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion_cuda_kernels::digest::Digest;

use super::call::{check_fraction, coerce_fractions, constant_fractions};
use super::documentation;
use super::stored::{self, DigestReader, DigestWriter};
use super::value::{ValueType, element_type, lists};
use crate::execution::kernel_error;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reading {
    Percentile,
    Rank,
    TrimmedMean,
    Count,
    ToBytes,
    FromBytes,
}

impl Reading {
    pub const ALL: [Self; 6] = [
        Self::Percentile,
        Self::Rank,
        Self::TrimmedMean,
        Self::Count,
        Self::ToBytes,
        Self::FromBytes,
    ];

    /// How it is called.
    pub fn syntax(self) -> &'static str {
        match self {
            Self::Percentile => "tdigest_percentile(digest, p)",
            Self::Rank => "tdigest_rank(digest, x)",
            Self::TrimmedMean => "tdigest_trimmed_mean(digest, low, high)",
            Self::Count => "tdigest_count(digest)",
            Self::ToBytes => "tdigest_to_bytes(digest)",
            Self::FromBytes => "tdigest_from_bytes(bytes)",
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct DigestFunction {
    reading: Reading,
    signature: Signature,
}

impl DigestFunction {
    pub fn new(reading: Reading) -> Self {
        Self {
            reading,
            signature: Signature::user_defined(Volatility::Immutable),
        }
    }

    /// The types that the arguments are cast to, and the type of the result.
    fn types(&self, given: &[DataType]) -> Result<(Vec<DataType>, DataType)> {
        use DataType::*;
        let (name, syntax) = (self.name(), self.reading.syntax());
        if given.len() != syntax.split(',').count() {
            return plan_err!(
                "{name} was given {} arguments: call it as {syntax}",
                given.len()
            );
        }
        let value = self.value_type(&given[0])?;
        let (rest, result) = match self.reading {
            Reading::Percentile => {
                let p = coerce_fractions(name, &given[1])?;
                let result = value.result_type(element_type(&p).is_some());
                (vec![p], result)
            }
            Reading::Rank => (vec![value.data_type], Float64),
            Reading::TrimmedMean if value.data_type.is_numeric() => {
                (vec![Float64, Float64], Float64)
            }
            Reading::TrimmedMean => {
                return plan_err!(
                    "{name} needs a digest of numbers, not of {}",
                    value.data_type
                );
            }
            Reading::Count => (vec![], Int64),
            Reading::ToBytes => (vec![], Binary),
            Reading::FromBytes => return Ok((vec![LargeBinary], stored::digest_type(&value))),
        };
        Ok(([given[0].clone()].into_iter().chain(rest).collect(), result))
    }

    fn value_type(&self, first: &DataType) -> Result<ValueType> {
        match self.reading {
            Reading::FromBytes if first.is_binary() || first.is_null() => {
                ValueType::of(self.name(), &DataType::Float64)
            }
            Reading::FromBytes => plan_err!("{} needs bytes, but was given {first}", self.name()),
            _ => stored::value_type(self.name(), first),
        }
    }

    fn evaluate(
        &self,
        value: &ValueType,
        digests: &Digests,
        rest: &[ArrayRef],
    ) -> Result<ArrayRef> {
        Ok(match self.reading {
            Reading::Percentile => self.percentiles(value, digests, &rest[0])?,
            Reading::Rank => {
                let (values, words) = (value.to_words(&rest[0])?, value.domain.words());
                let rank = |row, digest: &Digest| {
                    Ok(rest[0]
                        .is_valid(row)
                        .then(|| digest.rank(&values[row * words..][..words])))
                };
                Arc::new(digests.map::<_, Float64Array>(rank)?)
            }
            Reading::TrimmedMean => {
                let (low, high) = (
                    rest[0].as_primitive::<Float64Type>(),
                    rest[1].as_primitive::<Float64Type>(),
                );
                let mean = |row, digest: &Digest| match (low.value(row), high.value(row)) {
                    _ if low.is_null(row) || high.is_null(row) => Ok(None),
                    (low, high) if 0.0 <= low && low < high && high <= 1.0 => {
                        Ok(Some(digest.trimmed_mean(low, high) / value.unit()))
                    }
                    (low, high) => plan_err!(
                        "{} needs 0 <= low < high <= 1, but was given {low} and {high}",
                        self.name()
                    ),
                };
                Arc::new(digests.map::<_, Float64Array>(mean)?)
            }
            Reading::Count => {
                Arc::new(digests.map::<_, Int64Array>(|_, digest| Ok(Some(digest.count() as i64)))?)
            }
            Reading::ToBytes => {
                let bytes = |_, digest: &Digest| {
                    digest
                        .to_java_bytes(value.unit())
                        .map(Some)
                        .map_err(kernel_error)
                };
                Arc::new(digests.map::<_, BinaryArray>(bytes)?)
            }
            Reading::FromBytes => return internal_err!("bytes are not a digest"),
        })
    }

    fn percentiles(&self, value: &ValueType, digests: &Digests, p: &dyn Array) -> Result<ArrayRef> {
        let list = p.as_list_opt::<i32>();
        let numbers = list
            .map_or(p, |list| list.values())
            .as_primitive::<Float64Type>();
        let (mut words, mut lengths, mut nulls) =
            (Vec::new(), Vec::new(), NullBufferBuilder::new(p.len()));
        for row in 0..p.len() {
            let range = list.map_or(row..row + 1, |list| {
                list.offsets()[row] as usize..list.offsets()[row + 1] as usize
            });
            let length = digests.with(row, |digest| {
                if p.is_null(row) {
                    return Ok(None);
                }
                let check = |index| {
                    check_fraction(
                        self.name(),
                        numbers.is_valid(index).then(|| numbers.value(index)),
                    )
                };
                digest.write_percentiles(
                    &range.clone().map(check).collect::<Result<Vec<_>>>()?,
                    &mut words,
                );
                Ok(Some(range.len()))
            })?;
            nulls.append(length.is_some());
            lengths.push(length.unwrap_or(0));
            if list.is_none() {
                words.resize((row + 1) * value.domain.words(), 0);
            }
        }
        match list {
            Some(_) => lists(value.to_array(words, None)?, &lengths, nulls.finish()),
            None => value.to_array(words, nulls.finish()),
        }
    }
}

fn from_bytes(value: &ValueType, bytes: &dyn Array) -> Result<ArrayRef> {
    let mut writer = DigestWriter::new(value);
    for bytes in bytes.as_binary::<i64>() {
        let digest = bytes
            .map(Digest::from_java_bytes)
            .transpose()
            .map_err(kernel_error)?;
        writer.push(digest.flatten().as_ref());
    }
    writer.finish()
}

/// The digest of each row. One that is the same for all rows is read once.
struct Digests {
    reader: DigestReader,
    constant: Option<Option<Digest>>,
    rows: usize,
}

impl Digests {
    fn with<T>(
        &self,
        row: usize,
        read: impl FnOnce(&Digest) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        match &self.constant {
            Some(digest) => digest.as_ref().map_or(Ok(None), read),
            None => self.reader.get(row)?.as_ref().map_or(Ok(None), read),
        }
    }

    fn map<T, A: FromIterator<Option<T>>>(
        &self,
        read: impl Fn(usize, &Digest) -> Result<Option<T>>,
    ) -> Result<A> {
        (0..self.rows)
            .map(|row| self.with(row, |digest| read(row, digest)))
            .collect()
    }
}

impl ScalarUDFImpl for DigestFunction {
    fn name(&self) -> &str {
        self.reading.syntax().split('(').next().unwrap_or_default()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        // DataFusion buries an error from here in a list of signatures, so `return_type` gives it.
        Ok(self
            .types(given)
            .map_or_else(|_| given.to_vec(), |types| types.0))
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(self.types(given)?.1)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        let given: Vec<_> = arguments
            .arg_fields
            .iter()
            .map(|field| field.data_type().clone())
            .collect();
        let result = self.return_type(&given)?;
        if let (Reading::Percentile, [_, Some(p)]) = (self.reading, arguments.scalar_arguments)
            && !p.is_null()
        {
            constant_fractions(self.name(), p)?;
        }
        Ok(Field::new(self.name(), result, true).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let is_constant = |argument: &ColumnarValue| matches!(argument, ColumnarValue::Scalar(_));
        let all_constant = call.args.iter().all(is_constant);
        let rows = if all_constant { 1 } else { call.number_rows };
        let (first, value) = (
            call.args[0].to_array(1)?,
            self.value_type(&call.args[0].data_type())?,
        );
        let result = if self.reading == Reading::FromBytes {
            from_bytes(&value, &first)?
        } else {
            let reader = DigestReader::new(&value, &first)?;
            let constant = is_constant(&call.args[0])
                .then(|| reader.get(0))
                .transpose()?;
            let rest = call.args[1..]
                .iter()
                .map(|argument| argument.to_array(rows));
            self.evaluate(
                &value,
                &Digests {
                    reader,
                    constant,
                    rows,
                },
                &rest.collect::<Result<Vec<_>>>()?,
            )?
        };
        Ok(match all_constant {
            true => ScalarValue::try_from_array(&result, 0)?.into(),
            false => result.into(),
        })
    }

    fn documentation(&self) -> Option<&Documentation> {
        documentation::scalar(self.reading)
    }
}
