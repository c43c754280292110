//! `to_vector(x)`: text or any list of numbers, as a list of Float32.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray, Float32Builder, ListBuilder};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::utils::take_function_args;
use datafusion::common::{exec_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::functions::utils::make_scalar_function;
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use datafusion_cuda_kernels::distance::Metric;

use super::SECTION;
use crate::vector::{cast_items, check_type};

const NAME: &str = "to_vector";
/// The characters of bad text that an error repeats.
const QUOTED_CHARS: usize = 40;
/// Of JSON and lists, of Python's tuples, and of PostgreSQL's arrays.
const BRACKETS: [(char, char); 3] = [('[', ']'), ('(', ')'), ('{', '}')];

static DOCUMENTATION: LazyLock<Documentation> = LazyLock::new(|| {
    let description = "Converts text such as `'[1, 2, 3]'`, or a list of numbers of any type and layout, to a list of `FLOAT`.";
    Documentation::builder(SECTION, description, "to_vector(x)")
        .with_sql_example(
            "```sql\nSELECT l2_distance(to_vector('[0, 0]'), to_vector([3, 4]));\n```",
        )
        .build()
});

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct ToVector(Signature);

impl ToVector {
    pub fn new() -> Self {
        Self(Signature::user_defined(Volatility::Immutable))
    }
}

fn vector_type() -> DataType {
    DataType::new_list(DataType::Float32, true)
}

impl ScalarUDFImpl for ToVector {
    fn name(&self) -> &str {
        NAME
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(vector_type())
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let [given] = take_function_args(NAME, types)?;
        let is_text = match given {
            DataType::Dictionary(_, values) => values.is_string(),
            other => other.is_string(),
        };
        match check_type(NAME, given, Metric::L2) {
            _ if is_text => Ok(vec![DataType::Utf8View]),
            Ok(()) => Ok(vec![given.clone()]),
            Err(_) => plan_err!("{NAME} needs text or a list of numbers, but got {given}"),
        }
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        make_scalar_function(convert, Vec::new())(&args.args)
    }

    fn documentation(&self) -> Option<&Documentation> {
        Some(&DOCUMENTATION)
    }
}

fn convert(args: &[ArrayRef]) -> Result<ArrayRef> {
    let [given] = take_function_args(NAME, args)?;
    let Some(texts) = given.as_string_view_opt() else {
        return Ok(cast(
            &cast_items(given, &DataType::Float32)?,
            &vector_type(),
        )?);
    };
    let mut vectors = ListBuilder::new(Float32Builder::new());
    for text in texts {
        let text = text.map(str::trim).filter(|text| !text.is_empty());
        if let Some(text) = text {
            parse(text, vectors.values())?;
        }
        vectors.append(text.is_some());
    }
    Ok(Arc::new(vectors.finish()))
}

fn parse(text: &str, values: &mut Float32Builder) -> Result<()> {
    let refuse = |part: &str, what: &str| {
        let more = if part.chars().nth(QUOTED_CHARS).is_some() {
            "..."
        } else {
            ""
        };
        exec_datafusion_err!("{NAME}: '{part:.QUOTED_CHARS$}{more}' is not {what}")
    };
    let within = |(open, close)| text.strip_prefix(open)?.strip_suffix(close);
    let inside = BRACKETS.into_iter().find_map(within);
    let inside = inside.ok_or_else(|| refuse(text, "a vector such as '[1, 2, 3]'"))?;
    let mut append = |item: &str| {
        match without_numpy_type(item).parse() {
            Ok(value) => values.append_value(value),
            Err(_) if item.eq_ignore_ascii_case("null") || item == "None" => values.append_null(),
            Err(_) if item == "..." => {
                let cause = "whole: NumPy prints only the ends of a long array. Save vectors as lists, or as Parquet";
                return Err(refuse(text, cause));
            }
            Err(_) => return Err(refuse(item, "a number")),
        }
        Ok(())
    };
    // NumPy prints an array without commas.
    match inside.contains(',') {
        // Python ends a tuple of one with a comma.
        true => (inside.split_terminator(','))
            .map(str::trim)
            .try_for_each(&mut append),
        false => inside.split_whitespace().try_for_each(&mut append),
    }
}

/// Python prints the NumPy numbers in a list as `np.float32(1.5)`.
fn without_numpy_type(item: &str) -> &str {
    let number = || {
        item.strip_prefix("np.")?
            .split_once('(')?
            .1
            .strip_suffix(')')
    };
    number().unwrap_or(item)
}
