//! The scalar functions `<metric>_distance(a, b)`, and ours for DataFusion's own three.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::utils::take_function_args;
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::distance::{Metric, Order, Pairs};

use super::SECTION;
use crate::config::Settings;
use crate::execution::failure;
use crate::vector::{VectorColumn, check_type, list_item};

#[derive(Debug)]
pub(super) struct DistanceFunction {
    name: String,
    aliases: Vec<String>,
    /// Minkowski's order is the third argument, not the one held here.
    pub metric: Metric,
    /// Whether the result is minus the distance, as `inner_product` is.
    pub negated: bool,
    signature: Signature,
    documentation: OnceLock<Documentation>,
}

impl DistanceFunction {
    pub fn all() -> impl Iterator<Item = Self> {
        let own = Metric::ALL
            .iter()
            .map(|&metric| Self::new(format!("{}_distance", metric.name()), metric));
        own.chain([
            Self {
                aliases: vec!["list_distance".into()],
                ..Self::new("array_distance".into(), Metric::L2)
            },
            Self {
                aliases: vec!["dot_product".into()],
                negated: true,
                ..Self::new("inner_product".into(), Metric::Dot)
            },
        ])
    }

    fn new(name: String, metric: Metric) -> Self {
        let signature = Signature::user_defined(Volatility::Immutable);
        Self {
            name,
            aliases: Vec::new(),
            metric,
            negated: false,
            signature,
            documentation: OnceLock::new(),
        }
    }

    /// NaN stands for NULL. A side of one row is a constant.
    fn distances(
        &self,
        job: &Job,
        metric: Metric,
        left: &ArrayRef,
        right: &ArrayRef,
    ) -> Result<Vec<f64>> {
        let (left, right) = (
            VectorColumn::try_new(left, metric)?,
            VectorColumn::try_new(right, metric)?,
        );
        let pairs = Pairs {
            left: left.vectors(),
            right: right.vectors(),
        };
        pairs.distances(job, metric).map_err(failure(&self.name))
    }

    /// Takes each run of rows with one order together.
    fn minkowski(
        &self,
        job: &Job,
        left: &ArrayRef,
        right: &ArrayRef,
        orders: &ArrayRef,
        rows: usize,
    ) -> Result<Vec<f64>> {
        let orders: Vec<_> = orders.as_primitive::<Float64Type>().iter().collect();
        let mut distances = Vec::with_capacity(rows);
        for run in orders.chunk_by(PartialEq::eq) {
            let (start, len) = (
                distances.len(),
                if orders.len() == 1 { rows } else { run.len() },
            );
            if let Some(p) = run[0] {
                let metric = Metric::Minkowski(Order::new(p).map_err(failure(&self.name))?);
                let part = |side: &ArrayRef| {
                    side.slice(start * usize::from(side.len() > 1), len.min(side.len()))
                };
                let found = self.distances(job, metric, &part(left), &part(right))?;
                distances.extend(found.into_iter().cycle().take(len));
            }
            distances.resize(start + len, f64::NAN);
        }
        Ok(distances)
    }

    fn describe(&self) -> Documentation {
        let name = &self.name;
        let description = match (self.negated, self.aliases.first()) {
            (true, Some(alias)) => format!(
                "The inner product, Σa·b. It replaces DataFusion's function, also called `{alias}`."
            ),
            (_, Some(alias)) => format!(
                "The same as `l2_distance`. It replaces DataFusion's function, also called `{alias}`."
            ),
            (_, None) => self.metric.summary().to_owned(),
        };
        let order = if self.metric.p().is_some() { ", p" } else { "" };
        Documentation::builder(SECTION, description, format!("{name}(a, b{order})")).build()
    }
}

impl ScalarUDFImpl for DistanceFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let mut coerced = types.to_vec();
        if self.metric.p().is_some() {
            let [_, _, p] = take_function_args(&self.name, types)?;
            if !(p.is_numeric() || p.is_string() || p.is_null()) {
                return plan_err!("{} needs a number as p, but got {p}", self.name);
            }
            coerced[2] = DataType::Float64;
        } else {
            let [_, _] = take_function_args(&self.name, types)?;
        }
        for vector in &mut coerced[..2] {
            // DataFusion's own functions read lists of text.
            if self.metric != Metric::BitHamming
                && list_item(vector).is_some_and(|item| item.data_type().is_string())
            {
                *vector = DataType::new_large_list(DataType::Float64, true);
            }
            check_type(&self.name, vector, self.metric)?;
        }
        if self.metric == Metric::BitHamming {
            narrow_the_wider(&mut coerced);
        }
        Ok(coerced)
    }

    fn simplify(
        &self,
        mut args: Vec<Expr>,
        context: &SimplifyContext,
    ) -> Result<ExprSimplifyResult> {
        if let Some(Expr::Literal(ScalarValue::Float64(Some(p)), _)) = args.get(2) {
            Order::new(*p).map_err(|error| plan_datafusion_err!("{}: {error}", self.name))?;
        }
        // Values are read in double precision anyway. DataFusion's own functions leave such casts.
        for arg in &mut args {
            if let Expr::Cast(cast) = arg
                && let DataType::List(item) | DataType::LargeList(item) = cast.field.data_type()
                && *item.data_type() == DataType::Float64
                && check_type(&self.name, &context.get_data_type(&cast.expr)?, self.metric).is_ok()
            {
                *arg = std::mem::take(&mut cast.expr);
            }
        }
        Ok(ExprSimplifyResult::Original(args))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let is_constant = args
            .args
            .iter()
            .all(|arg| matches!(arg, ColumnarValue::Scalar(_)));
        let rows = if is_constant { 1 } else { args.number_rows };
        let to_array = |arg: &ColumnarValue| match arg {
            ColumnarValue::Array(array) => Ok(Arc::clone(array)),
            ColumnarValue::Scalar(constant) => constant.to_array(),
        };
        let arrays = args.args.iter().map(to_array).collect::<Result<Vec<_>>>()?;
        let job = Settings::of(&args.config_options)?.job();
        let mut distances = match &arrays[..] {
            [left, right, orders] => self.minkowski(&job, left, right, orders, rows)?,
            _ => {
                let [left, right] = take_function_args(&self.name, &arrays)?;
                self.distances(&job, self.metric, left, right)?
            }
        };
        if self.negated {
            distances
                .iter_mut()
                .for_each(|distance| *distance = 0.0 - *distance);
        }
        let valid = BooleanBuffer::collect_bool(distances.len(), |row| !distances[row].is_nan());
        let nulls = Some(NullBuffer::new(valid)).filter(|nulls| nulls.null_count() > 0);
        let array = Float64Array::new(distances.into(), nulls);
        Ok(match is_constant {
            true => ColumnarValue::Scalar(ScalarValue::try_from_array(&array, 0)?),
            false => ColumnarValue::Array(Arc::new(array)),
        })
    }

    fn documentation(&self) -> Option<&Documentation> {
        Some(self.documentation.get_or_init(|| self.describe()))
    }
}

/// A literal such as `[255, 0]` holds 64-bit integers. Beside narrower ones it means those.
fn narrow_the_wider(types: &mut [DataType]) {
    let item = |side: &DataType| match list_item(side) {
        Some(item) => Some(item.data_type().clone()),
        None => side.is_binary().then_some(DataType::UInt8),
    };
    let width = |item: &DataType| item.primitive_width();
    for (wide, narrow) in [(0, 1), (1, 0)] {
        if let (Some(wider), Some(narrower)) = (item(&types[wide]), item(&types[narrow]))
            && width(&narrower).is_some_and(|narrow| Some(narrow) < width(&wider))
        {
            types[wide] = DataType::new_large_list(narrower, true);
        }
    }
}

impl PartialEq for DistanceFunction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for DistanceFunction {}

impl Hash for DistanceFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
