//! Keeps a model from being copied or parsed again for each row or batch.
//!
//! DataFusion clones a constant string for every batch, and prints it for every partition. So a rule
//! seals the model in a struct, whose arrays are shared, under a NULL, which prints as one word.
//! The text's address then tells that it is the same model.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, StringArray, StructArray, new_empty_array,
};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility, lit,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use datafusion_cuda_kernels::boosting::{Forest, Scorer};
use parking_lot::Mutex;

use super::features::Codes;
use super::predict::Predict;
use crate::execution::failure;

/// A query remembers this many addresses, and one more for each that it forgot too soon.
const MOST_KNOWN: usize = 64;

const SEALED: &str = "sealed model";

/// A model that is ready to score.
pub(super) struct Loaded {
    pub scorer: Scorer,
    /// For each feature that is given as text.
    pub codes: Vec<Option<Codes>>,
    /// Holding the text keeps its address from being used again.
    _text: ArrayRef,
}

/// The models that one call in one query has met, by the address and length of their text.
#[derive(Default)]
pub(super) struct KnownModels(Mutex<Known>);

#[derive(Default)]
struct Known {
    models: HashMap<(usize, usize), Arc<Loaded>>,
    /// A join gives the same views batch after batch. Other text is copied, so its addresses recur by chance.
    views_met: HashSet<(usize, usize)>,
    extra_room: usize,
}

impl KnownModels {
    /// `text` lies in `column`.
    pub fn get(&self, function: &str, column: &ArrayRef, text: &str) -> Result<Arc<Loaded>> {
        let (known, place) = (&mut *self.0.lock(), place_of(text));
        if let Some(loaded) = known.models.get(&place) {
            return Ok(Arc::clone(loaded));
        }
        if *column.data_type() == DataType::Utf8View && !known.views_met.insert(place) {
            known.extra_room += 1;
        }
        if known.models.len() >= MOST_KNOWN + known.extra_room {
            known.models.clear();
        }
        let forest = Forest::shared(text).map_err(failure(function))?;
        let codes = forest
            .model
            .features
            .iter()
            .map(|feature| feature.categories.as_deref().map(Codes::new))
            .collect();
        let loaded = Arc::new(Loaded {
            scorer: Scorer::new(forest),
            codes,
            _text: Arc::clone(column),
        });
        known.models.insert(place, Arc::clone(&loaded));
        Ok(loaded)
    }
}

impl fmt::Debug for KnownModels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KnownModels")
    }
}

pub(super) fn place_of(text: &str) -> (usize, usize) {
    (text.as_ptr().addr(), text.len())
}

pub(super) fn check_model_type(function: &str, model: &DataType) -> Result<()> {
    match model {
        DataType::Struct(fields) if fields.find(SEALED).is_some() => Ok(()),
        _ if model.is_string() || model.is_null() => Ok(()),
        _ => plan_err!("{function} needs a model, which is text, but was given {model}"),
    }
}

/// The model in each row of a column that passed [`check_model_type`].
pub(super) fn texts(column: &dyn Array) -> Vec<Option<&str>> {
    match column.data_type() {
        DataType::Struct(_) => match unseal(column) {
            Some(models) => texts(models),
            None => vec![None; column.len()],
        },
        DataType::Utf8View => column.as_string_view().iter().collect(),
        DataType::Utf8 => column.as_string::<i32>().iter().collect(),
        DataType::LargeUtf8 => column.as_string::<i64>().iter().collect(),
        _ => vec![None; column.len()],
    }
}

/// Arrays compare equal under a NULL, so constants that may be compared need a `fingerprint`.
fn seal(models: ArrayRef, fingerprint: String) -> Result<StructArray> {
    let (field, rows) = (
        Field::new("text", models.data_type().clone(), true),
        models.len(),
    );
    let sealed = StructArray::try_new(
        vec![field].into(),
        vec![models],
        Some(NullBuffer::new_null(rows)),
    )?;
    let fingerprints = StringArray::from_iter_values(std::iter::repeat_n(fingerprint, rows));
    let columns: Vec<ArrayRef> = vec![Arc::new(fingerprints), Arc::new(sealed)];
    let fields = ["fingerprint", SEALED]
        .iter()
        .zip(&columns)
        .map(|(name, column)| Field::new(*name, column.data_type().clone(), true));
    Ok(StructArray::try_new(fields.collect(), columns, None)?)
}

fn unseal(column: &dyn Array) -> Option<&ArrayRef> {
    column
        .as_struct()
        .column_by_name(SEALED)?
        .as_struct_opt()?
        .columns()
        .first()
}

/// [`seal`], for the result of a subquery.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Seal(Signature);

pub(super) fn seal_function() -> ScalarUDF {
    Seal(Signature::any(1, Volatility::Volatile)).into()
}

impl ScalarUDFImpl for Seal {
    fn name(&self) -> &str {
        "seal_model"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(seal(new_empty_array(&given[0]), String::new())?
            .data_type()
            .clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let sealed = seal(call.args[0].to_array(call.number_rows)?, String::new())?;
        Ok(ColumnarValue::Array(Arc::new(sealed)))
    }
}

#[derive(Debug)]
pub(super) struct ShareModels;

impl OptimizerRule for ShareModels {
    fn name(&self) -> &str {
        "share_models"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let is_prediction = |expr: &Expr| {
            Ok(matches!(expr, Expr::ScalarFunction(call) if call.func.inner().is::<Predict>()))
        };
        let search = |expr: &Expr| {
            Ok(if expr.exists(is_prediction)? {
                TreeNodeRecursion::Stop
            } else {
                TreeNodeRecursion::Continue
            })
        };
        if plan.apply_expressions(search)? == TreeNodeRecursion::Continue {
            return Ok(Transformed::no(plan));
        }
        let names = NamePreserver::new(&plan);
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr
                .transform_up(share)?
                .update_data(|expr| name.restore(expr)))
        })
    }
}

/// Gives a call of a prediction function a memory of its own, and wraps its model if that is constant.
fn share(mut expr: Expr) -> Result<Transformed<Expr>> {
    let mut changed = false;
    if let Expr::ScalarFunction(call) = &mut expr
        && let Some(predict) = call.func.inner().downcast_ref::<Predict>()
    {
        if let Some(bound) = predict.with_memory() {
            (call.func, changed) = (Arc::new(bound.into()), true);
        }
        match call.args.first_mut() {
            Some(Expr::ScalarSubquery(query))
                if query.subquery.schema().field(0).data_type().is_string()
                    && query.outer_ref_columns.is_empty() =>
            {
                let model = Expr::Column(query.subquery.schema().qualified_field(0).into());
                let wrapped = LogicalPlanBuilder::from(Arc::clone(&query.subquery))
                    .project([seal_function().call(vec![model]).alias("model")])?;
                (query.subquery, changed) = (Arc::new(wrapped.build()?), true);
            }
            Some(model) => {
                if let Some(text) = model
                    .as_literal()
                    .filter(|text| text.data_type().is_string())
                {
                    let hash = text.try_as_str().flatten().map(Forest::fingerprint);
                    let wrapped = seal(text.to_array()?, format!("{hash:x?}"))?;
                    (*model, changed) = (lit(ScalarValue::Struct(Arc::new(wrapped))), true);
                }
            }
            None => {}
        }
    }
    Ok(Transformed::new_transformed(expr, changed))
}
