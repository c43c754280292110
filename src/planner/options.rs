//! The options of a plan node. They stay expressions until physical planning, as any may be a parameter.

use std::borrow::Cow;
use std::fmt;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion_cuda_kernels::distance::Metric;

/// Each getter gives `None` for an option that is absent or NULL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Options {
    function: Cow<'static, str>,
    names: Vec<Cow<'static, str>>,
    #[cfg_attr(feature = "proto", serde(with = "crate::codec::exprs"))]
    values: Vec<Expr>,
}

impl Options {
    /// No options. Errors will name `function`.
    pub fn new(function: &'static str) -> Self {
        Self {
            function: function.into(),
            names: Vec::new(),
            values: Vec::new(),
        }
    }

    #[must_use]
    pub fn with(mut self, name: &'static str, value: Expr) -> Self {
        self.names.push(name.into());
        self.values.push(value);
        self
    }

    /// With this value for an option, unless it has one.
    #[must_use]
    pub fn or(self, name: &'static str, value: Expr) -> Self {
        match self.has(name) {
            true => self,
            false => self.with(name, value),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    /// Whether no option waits for a parameter, so that all can be checked now.
    pub fn are_bound(&self) -> bool {
        !self.values.iter().any(has_parameter)
    }

    pub fn integer(&self, name: &str) -> Result<Option<i64>> {
        Ok(
            match self.get(name, "an integer", DataType::is_integer, DataType::Int64)? {
                ScalarValue::Int64(value) => value,
                _ => None,
            },
        )
    }

    /// Text such as `'inf'` is read as a number too.
    pub fn float(&self, name: &str) -> Result<Option<f64>> {
        Ok(
            match self.get(
                name,
                "a number",
                |found| found.is_numeric() || found.is_string(),
                DataType::Float64,
            )? {
                ScalarValue::Float64(value) => value,
                _ => None,
            },
        )
    }

    pub fn boolean(&self, name: &str) -> Result<Option<bool>> {
        Ok(
            match self.get(
                name,
                "true or false",
                |found| *found == DataType::Boolean,
                DataType::Boolean,
            )? {
                ScalarValue::Boolean(value) => value,
                _ => None,
            },
        )
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        Ok(
            match self.get(name, "text", DataType::is_string, DataType::Utf8)? {
                ScalarValue::Utf8(value) => value,
                _ => None,
            },
        )
    }

    /// The options `metric` and `p`. The default is `l2`.
    pub fn metric(&self) -> Result<Metric> {
        let name = self.text("metric")?;
        Metric::parse(
            name.as_deref().unwrap_or(Metric::L2.name()),
            self.float("p")?,
        )
        .map_err(|error| plan_datafusion_err!("{}: {error}", self.function))
    }

    fn get(
        &self,
        name: &str,
        wanted: &str,
        accepts: fn(&DataType) -> bool,
        data_type: DataType,
    ) -> Result<ScalarValue> {
        let Some(index) = self.names.iter().position(|known| known == name) else {
            return Ok(ScalarValue::Null);
        };
        let (function, expr) = (&self.function, self.values[index].clone().unalias());
        if has_parameter(&expr) {
            return plan_err!("{function} needs {name}, but no value was given for {expr}");
        }
        let fold = |expr| {
            let simplifier = ExprSimplifier::new(SimplifyContext::default());
            simplifier.simplify(simplifier.coerce(expr, &DFSchema::empty())?)
        };
        let folded = match expr.clone() {
            literal @ Expr::Literal(..) => literal,
            other => fold(other)?,
        };
        let Expr::Literal(value, _) = folded else {
            return plan_err!(
                "{function} needs a constant or a parameter as {name}, but got {expr}"
            );
        };
        match value.cast_to(&data_type) {
            Ok(cast) if value.is_null() || accepts(&value.data_type()) => Ok(cast),
            _ => plan_err!("{function} needs {wanted} as {name}, but got {value}"),
        }
    }

    pub(super) fn expressions(&self) -> Vec<Expr> {
        self.values.clone()
    }

    pub(super) fn with_expressions(&self, values: Vec<Expr>) -> Self {
        Self {
            function: self.function.clone(),
            names: self.names.clone(),
            values,
        }
    }
}

fn has_parameter(expr: &Expr) -> bool {
    expr.exists(|expr| Ok(matches!(expr, Expr::Placeholder(_))))
        .unwrap_or(false)
}

/// Each option, after a space.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.names
            .iter()
            .zip(&self.values)
            .try_for_each(|(name, value)| {
                write!(f, " {name}={}", value.clone().unalias().human_display())
            })
    }
}
