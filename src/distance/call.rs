//! Recognises a distance in an expression, for the rules that turn sorts and joins into searches.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion_cuda_kernels::distance::{Metric, Order};

use super::function::DistanceFunction;

/// The distance from `left` to `right`, or minus that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DistanceCall<'a> {
    pub metric: Metric,
    pub left: &'a Expr,
    pub right: &'a Expr,
    /// Whether larger values of the expression are nearer, as with `inner_product`.
    pub negated: bool,
}

impl<'a> DistanceCall<'a> {
    /// Sees through aliases and minus signs. Minkowski's order must be a literal, as a constant is
    /// once expressions are simplified. With `cuda.rewrite = false`, DataFusion's functions are not ours.
    pub fn of(expr: &'a Expr) -> Option<Self> {
        match expr {
            Expr::Alias(alias) => Self::of(&alias.expr),
            Expr::Negative(inner) => Self::of(inner).map(|call| Self {
                negated: !call.negated,
                ..call
            }),
            Expr::ScalarFunction(call) => {
                let function = call.func.inner().downcast_ref::<DistanceFunction>()?;
                let (left, right, metric) = match &call.args[..] {
                    [left, right] => (left, right, function.metric),
                    [left, right, Expr::Literal(ScalarValue::Float64(p), _)] => {
                        (left, right, Metric::Minkowski(Order::new((*p)?).ok()?))
                    }
                    _ => return None,
                };
                Some(Self {
                    metric,
                    left,
                    right,
                    negated: function.negated,
                })
            }
            _ => None,
        }
    }
}
