//! The functions `gbdt_predict` and `gbdt_predict_proba`.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{
    Array, ArrayRef, Float64Array, ListArray, UInt32Array, new_null_array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::{interleave, take};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::utils::take_function_args;
use datafusion::common::{ScalarValue, exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use datafusion_cuda_kernels::boosting::{Link, Model, Table};
use datafusion_cuda_kernels::device::Job;

use super::models::{KnownModels, Loaded, check_model_type, place_of, texts};
use super::{SECTION, features};
use crate::config::Settings;
use crate::execution::failure;

#[derive(Debug)]
pub(super) struct Predict {
    gives_probabilities: bool,
    /// Absent in the session's own instance, which outlives queries.
    known: Option<KnownModels>,
    signature: Signature,
}

impl Predict {
    pub fn new(gives_probabilities: bool) -> Self {
        Self {
            gives_probabilities,
            known: None,
            signature: Signature::user_defined(Volatility::Immutable),
        }
    }

    /// An instance for one query, unless this is one.
    pub fn with_memory(&self) -> Option<Self> {
        self.known.is_none().then(|| Self {
            known: Some(KnownModels::default()),
            ..Self::new(self.gives_probabilities)
        })
    }

    fn coerce(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let [model, features] = take_function_args(self.name(), given)?;
        check_model_type(self.name(), model)?;
        Ok(vec![
            model.clone(),
            features::coerce(self.name(), features)?,
        ])
    }

    /// The rows of each model are scored together.
    fn predict_by_row(
        &self,
        job: &Job,
        known: &KnownModels,
        models: &ArrayRef,
        features: &ArrayRef,
        nothing: ArrayRef,
    ) -> Result<ArrayRef> {
        let (mut parts, mut index_of) = (Vec::<(&str, Vec<u32>)>::new(), HashMap::new());
        let mut places = vec![(0, 0); models.len()];
        for (row, text) in texts(models).into_iter().enumerate() {
            let Some(text) = text else { continue };
            let index = *index_of.entry(place_of(text)).or_insert_with(|| {
                parts.push((text, Vec::new()));
                parts.len() - 1
            });
            places[row] = (index + 1, parts[index].1.len());
            parts[index].1.push(row as u32);
        }
        let mut results = vec![nothing];
        for (text, rows) in parts {
            let features = take(features, &UInt32Array::from(rows), None)?;
            results.push(self.predict(job, &*known.get(self.name(), models, text)?, &features)?);
        }
        Ok(interleave(
            &results.iter().map(AsRef::as_ref).collect::<Vec<_>>(),
            &places,
        )?)
    }

    fn predict(&self, job: &Job, loaded: &Loaded, features: &dyn Array) -> Result<ArrayRef> {
        let model = &loaded.scorer.forest.model;
        if self.gives_probabilities && matches!(model.link, Link::Identity | Link::Exp) {
            return exec_err!(
                "{} needs a model of classes: use gbdt_predict for a regression",
                self.name()
            );
        }
        let floats = self.columns(loaded, features)?;
        let table = Table::new(vec![floats.iter().map(features::view).collect()]);
        let predictions = loaded
            .scorer
            .predict(job, &table)
            .map_err(failure(self.name()))?;
        Ok(self.present(model, predictions))
    }

    /// The model's features, in its order.
    fn columns(&self, loaded: &Loaded, given: &dyn Array) -> Result<Vec<ArrayRef>> {
        let (name, wanted) = (self.name(), &loaded.scorer.forest.model.features);
        let count = match given.data_type() {
            DataType::Struct(fields) => fields.len(),
            _ => wanted.len(),
        };
        let columns = features::columns(name, given, count)?;
        let mut places = HashMap::new();
        if let DataType::Struct(fields) = given.data_type() {
            // LightGBM writes a space in a name as an underscore.
            places.extend(
                fields
                    .iter()
                    .enumerate()
                    .map(|(place, field)| (field.name().replace(' ', "_"), place)),
            );
            places.extend(
                fields
                    .iter()
                    .enumerate()
                    .map(|(place, field)| (field.name().clone(), place)),
            );
        }
        let column = |index: usize| {
            let feature = &wanted[index].name;
            let place = if places.is_empty() {
                Some(&index)
            } else {
                places.get(feature)
            };
            let column = &columns[*place.ok_or_else(|| {
                exec_datafusion_err!("{name}: the model's feature '{feature}' is missing")
            })?];
            match &loaded.codes[index] {
                Some(codes) => codes.encode(column),
                None if features::is_number(column.data_type()) => features::to_floats(column),
                None => exec_err!(
                    "{name}: the model needs a number as the feature '{feature}', but was given text"
                ),
            }
        };
        (0..wanted.len()).map(column).collect()
    }

    fn present(&self, model: &Model, predictions: Vec<f64>) -> ArrayRef {
        let likeliest = |classes: &[f64]| {
            (0..classes.len()).fold(0, |best, class| {
                if classes[class] > classes[best] {
                    class
                } else {
                    best
                }
            })
        };
        let values = match (self.gives_probabilities, model.outputs) {
            (true, 1) => predictions.into_iter().flat_map(|p| [1.0 - p, p]).collect(),
            (false, 2..) => predictions
                .chunks(model.outputs)
                .map(|classes| likeliest(classes) as f64)
                .collect(),
            _ => predictions,
        };
        let (values, classes) = (Arc::new(Float64Array::from(values)), model.outputs.max(2));
        if !self.gives_probabilities {
            return values;
        }
        let offsets = OffsetBuffer::from_repeated_length(classes, values.len() / classes);
        Arc::new(ListArray::new(
            Arc::new(Field::new_list_field(DataType::Float64, true)),
            offsets,
            values,
            None,
        ))
    }

    fn describe(&self) -> Documentation {
        let description = match self.gives_probabilities {
            true => "The probability of each class, as a list. A binary model gives two.",
            false => {
                "A model's prediction, as Float64: the value, the probability of 1 for `binary`, or the class for `multiclass`."
            }
        };
        let name = self.name();
        Documentation::builder(SECTION, description, format!("{name}(model, features)"))
            .with_argument("model", "LightGBM's text, from `gbdt_train` or from LightGBM. NULL gives NULL.")
            .with_argument("features", "A struct, matched by name, or a list of numbers in the model's order.")
            .with_sql_example(format!("```sql\nSELECT {name}((SELECT model FROM m), {{km: km, carrier: carrier}}) FROM upcoming;\n```"))
            .build()
    }

    fn identity(&self) -> (bool, bool) {
        (self.gives_probabilities, self.known.is_some())
    }
}

impl PartialEq for Predict {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Predict {}

impl Hash for Predict {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl ScalarUDFImpl for Predict {
    fn name(&self) -> &str {
        if self.gives_probabilities {
            "gbdt_predict_proba"
        } else {
            "gbdt_predict"
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        // DataFusion buries an error from here in a list of signatures, so `return_type` gives it.
        Ok(self.coerce(given).unwrap_or_else(|_| given.to_vec()))
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        self.coerce(given)?;
        Ok(if self.gives_probabilities {
            DataType::new_list(DataType::Float64, true)
        } else {
            DataType::Float64
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (job, rows) = (Settings::of(&call.config_options)?.job(), call.number_rows);
        let (forgetful, [models, features]) = (
            KnownModels::default(),
            take_function_args(self.name(), &call.args)?,
        );
        let (known, features) = (
            self.known.as_ref().unwrap_or(&forgetful),
            features.to_array(rows)?,
        );
        let nothing = |rows| new_null_array(call.return_type(), rows);
        Ok(ColumnarValue::Array(match models {
            ColumnarValue::Array(models) => {
                self.predict_by_row(&job, known, models, &features, nothing(1))?
            }
            ColumnarValue::Scalar(model) => {
                let column = shared_array(model)?;
                match texts(&column)[0] {
                    Some(text) => {
                        self.predict(&job, &*known.get(self.name(), &column, text)?, &features)?
                    }
                    None => nothing(rows),
                }
            }
        }))
    }

    fn documentation(&self) -> Option<&Documentation> {
        static BOTH: LazyLock<[Documentation; 2]> =
            LazyLock::new(|| [false, true].map(|proba| Predict::new(proba).describe()));
        Some(&BOTH[usize::from(self.gives_probabilities)])
    }
}

/// A constant as one row, without copying a struct's array.
fn shared_array(value: &ScalarValue) -> Result<ArrayRef> {
    match value {
        ScalarValue::Struct(array) => Ok(Arc::clone(array) as _),
        other => other.to_array(),
    }
}
