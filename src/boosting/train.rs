//! The aggregates `gbdt_train` and `gbdt_train_weighted`.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, new_empty_array};
use datafusion::arrow::compute::{cast, concat, filter};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, Documentation, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion_cuda_kernels::boosting::{self, Feature, Options, Table, Training};
use rayon::prelude::*;

use super::features::{self, Codes};
use super::{SECTION, exec};
use crate::execution::{constant, failure};

/// What training takes for each row besides its bins, and for each of its classes.
const ROW_BYTES: usize = 48;
const CLASS_BYTES: usize = 16;

#[derive(Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Train {
    is_weighted: bool,
    #[cfg_attr(
        feature = "proto",
        serde(skip, default = "crate::codec::own_signature")
    )]
    signature: Signature,
}

impl Train {
    pub fn new(is_weighted: bool) -> Self {
        Self {
            is_weighted,
            signature: Signature::user_defined(Volatility::Immutable),
        }
    }

    fn syntax(&self) -> &'static str {
        match self.is_weighted {
            true => "gbdt_train_weighted(label, weight, features [, options])",
            false => "gbdt_train(label, features [, options])",
        }
    }

    /// The label, perhaps a weight, and the features.
    fn columns(&self) -> usize {
        2 + usize::from(self.is_weighted)
    }

    fn coerce(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let (name, columns) = (self.name(), self.columns());
        if !(columns..=columns + 1).contains(&given.len()) {
            return plan_err!(
                "{name} was given {} arguments: call it as {}",
                given.len(),
                self.syntax()
            );
        }
        let mut coerced = given.to_vec();
        for (role, data_type) in ["label", "weight"].iter().zip(&mut coerced[..columns - 1]) {
            if !features::is_number(data_type) {
                return plan_err!(
                    "{name} needs a number or a boolean as the {role}, but was given {data_type}"
                );
            }
            *data_type = features::float_type(data_type);
        }
        coerced[columns - 1] = features::coerce(name, &given[columns - 1])?;
        match given.get(columns) {
            // A parameter has no type until it has its value.
            None | Some(DataType::Struct(_) | DataType::Null) => Ok(coerced),
            Some(other) => plan_err!(
                "{name} needs options as a struct, such as {{max_depth: 8}}, but was given {other}"
            ),
        }
    }

    pub fn options(&self, arguments: &[Arc<dyn PhysicalExpr>]) -> Result<Options> {
        let Some(given) = arguments.get(self.columns()) else {
            return Ok(Options::default());
        };
        let Some(ScalarValue::Struct(given)) = constant(given)? else {
            return plan_err!("{} needs its options to be constants", self.name());
        };
        let text = |column: &ArrayRef| {
            Ok(if column.is_valid(0) {
                array_value_to_string(column, 0)?
            } else {
                "NULL".into()
            })
        };
        let texts = given
            .columns()
            .iter()
            .map(text)
            .collect::<Result<Vec<_>>>()?;
        let pairs = given
            .column_names()
            .into_iter()
            .zip(texts.iter().map(String::as_str));
        Options::parse(pairs).map_err(|error| plan_datafusion_err!("{}: {error}", self.name()))
    }

    fn describe(&self) -> Documentation {
        let (description, label) = match self.is_weighted {
            true => (
                "`gbdt_train` with a weight for each row. Zero or NULL skips the row.",
                "_weighted(late, passengers",
            ),
            false => (
                "Trains gradient-boosted trees, and gives the model as LightGBM's text. Rows with a NULL label are skipped.",
                "(late",
            ),
        };
        let example = format!(
            "```sql\nCREATE TABLE m AS\nSELECT gbdt_train{label}, {{km: km, carrier: carrier}}, {{objective: 'binary'}}) AS model FROM flights;\n```"
        );
        Documentation::builder(SECTION, description, self.syntax())
            .with_argument(
                "label",
                "A number; 0, 1 or a boolean for `binary`; a class from 0 for `multiclass`.",
            )
            .with_argument(
                "features",
                "A struct of numbers and texts, or a list of numbers.",
            )
            .with_argument("options", "A constant struct.")
            .with_sql_example(example)
            .build()
    }
}

impl AggregateUDFImpl for Train {
    fn name(&self) -> &str {
        self.syntax().split('(').next().unwrap_or_default()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        // DataFusion buries an error from here in a list of signatures, so `return_type` gives it.
        Ok(self.coerce(given).unwrap_or_else(|_| given.to_vec()))
    }

    /// A view, so that a join shares one copy of a model among its rows.
    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        self.coerce(given).map(|_| DataType::Utf8View)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let list = |(index, column): (usize, &FieldRef)| {
            let name = format_state_name(arguments.name, &index.to_string());
            Field::new(
                name,
                DataType::new_large_list(column.data_type().clone(), true),
                true,
            )
            .into()
        };
        Ok(arguments
            .input_fields
            .iter()
            .take(self.columns())
            .enumerate()
            .map(list)
            .collect())
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if arguments.is_distinct {
            return plan_err!(
                "{} does not take DISTINCT: use SELECT DISTINCT in a subquery",
                self.name()
            );
        }
        let types = arguments
            .expr_fields
            .iter()
            .take(self.columns())
            .map(|field| field.data_type().clone());
        let (name, options) = (self.name().into(), self.options(arguments.exprs)?);
        Ok(Box::new(Rows {
            name,
            options,
            types: types.collect(),
            batches: Vec::new(),
            bytes: 0,
        }))
    }

    fn documentation(&self) -> Option<&Documentation> {
        static BOTH: LazyLock<[Documentation; 2]> =
            LazyLock::new(|| [false, true].map(|weighted| Train::new(weighted).describe()));
        Some(&BOTH[usize::from(self.is_weighted)])
    }
}

/// The rows to train on, kept as the batches they came in. The features are the last column.
#[derive(Debug)]
struct Rows {
    name: String,
    options: Options,
    types: Vec<DataType>,
    batches: Vec<Vec<ArrayRef>>,
    bytes: usize,
}

impl Rows {
    fn keep(&mut self, batch: Vec<ArrayRef>) -> Result<()> {
        let (rows, features) = (batch[0].len(), &batch[batch.len() - 1]);
        let count = features::count(features).unwrap_or(0);
        let held = match features.as_list_opt::<i64>() {
            // The list, and its copy by column.
            Some(lists) => {
                let size = |item: &DataType| item.primitive_width().unwrap_or(8);
                let item = lists.value_type();
                rows * count * (size(&item) + size(&features::float_type(&item)))
            }
            None => features::size(features.as_struct())?,
        };
        let working = count.next_multiple_of(32) + ROW_BYTES + CLASS_BYTES * self.options.num_class;
        self.bytes += held + rows * working;
        self.batches.extend((rows > 0).then_some(batch));
        Ok(())
    }

    /// Without a row that has features there is no model.
    fn train(&self) -> Result<Option<String>> {
        let last = self.types.len() - 1;
        let mut batches = self.batches.iter();
        let Some(count) = batches.find_map(|batch| features::count(&batch[last])) else {
            return Ok(None);
        };
        let split = |batch: &Vec<ArrayRef>| features::columns(&self.name, &batch[last], count);
        let columns: Vec<_> = self.batches.par_iter().map(split).collect::<Result<_>>()?;
        let describe = |(index, name): (usize, String)| {
            let commonest = || {
                features::commonest(
                    columns.iter().map(|batch| &batch[index]),
                    self.options.most_categories(),
                )
            };
            let categories = features::is_text(columns[0][index].data_type())
                .then(commonest)
                .transpose()?;
            Ok(Feature {
                name,
                categories,
                range: None,
            })
        };
        let names = features::names(&self.types[last], count);
        let features: Vec<Feature> = names
            .into_par_iter()
            .enumerate()
            .map(describe)
            .collect::<Result<_>>()?;
        let codes: Vec<_> = features
            .iter()
            .map(|feature| feature.categories.as_deref().map(Codes::new))
            .collect();
        let encode = |(column, codes): (ArrayRef, &Option<Codes>)| match codes {
            Some(codes) => codes.encode(&column),
            None => features::to_floats(&column),
        };
        let encode_batch =
            |batch: Vec<ArrayRef>| batch.into_iter().zip(&codes).map(encode).collect();
        let floats: Vec<Vec<ArrayRef>> = columns
            .into_par_iter()
            .map(encode_batch)
            .collect::<Result<_>>()?;

        let values = Table::new(
            floats
                .iter()
                .map(|batch| batch.iter().map(features::view).collect())
                .collect(),
        );
        let targets = Table::new(
            self.batches
                .iter()
                .map(|batch| batch[..last].iter().map(features::view).collect())
                .collect(),
        );
        let training = Training {
            options: &self.options,
            features,
            values: &values,
            targets: &targets,
        };
        let model = boosting::train(&exec::current_job(), training).map_err(failure(&self.name))?;
        Ok(Some(model.to_text(&self.options)))
    }
}

impl Accumulator for Rows {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let columns = &arguments[..self.types.len()];
        let weights = (columns.len() > 2)
            .then(|| cast(&columns[1], &DataType::Float64))
            .transpose()?;
        if weights.is_none() && columns[0].null_count() == 0 {
            return self.keep(columns.to_vec());
        }
        let weights = weights.as_ref().map(AsArray::as_primitive::<Float64Type>);
        let counts = |row| {
            columns[0].is_valid(row)
                && weights.is_none_or(|weights| weights.is_valid(row) && weights.value(row) != 0.0)
        };
        let kept = BooleanArray::from((0..columns[0].len()).map(counts).collect::<Vec<_>>());
        self.keep(
            columns
                .iter()
                .map(|column| filter(column, &kept))
                .collect::<Result<_, _>>()?,
        )
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let batches = std::mem::take(&mut self.batches);
        let list = |(index, data_type): (usize, &DataType)| {
            let parts: Vec<&dyn Array> =
                batches.iter().map(|batch| batch[index].as_ref()).collect();
            let whole = if parts.is_empty() {
                new_empty_array(data_type)
            } else {
                concat(&parts)?
            };
            Ok(SingleRowListArrayBuilder::new(whole).build_large_list_scalar())
        };
        self.bytes = 0;
        self.types.iter().enumerate().map(list).collect()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        (0..states[0].len()).try_for_each(|row| {
            self.keep(
                states
                    .iter()
                    .map(|lists| lists.as_list::<i64>().value(row))
                    .collect(),
            )
        })
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.train().map(ScalarValue::Utf8View)
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.bytes
    }
}
