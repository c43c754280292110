//! Gives each percentile aggregate the session's settings, checks its constants while planning,
//! and puts ours in place of DataFusion's `approx_percentile_cont` and its kin.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool};
use datafusion::functions_aggregate::approx_median::ApproxMedian;
use datafusion::functions_aggregate::approx_percentile_cont::ApproxPercentileCont;
use datafusion::functions_aggregate::approx_percentile_cont_with_weight::ApproxPercentileContWithWeight;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ExprSchemable, LogicalPlan, WindowFrame, WindowFunctionDefinition,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::call::{Call, Kind};
use super::function::DigestAggregate;
use crate::config::Settings;

/// A batch of 8,192 large groups' states takes about this much.
const SMALL_POOL: usize = 1 << 30;

#[derive(Debug)]
pub(super) struct ConfigurePercentiles;

impl OptimizerRule for ConfigurePercentiles {
    fn name(&self) -> &str {
        "configure_percentiles"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let input = match &plan {
            LogicalPlan::Aggregate(aggregate) => Arc::clone(&aggregate.input),
            LogicalPlan::Window(window) => Arc::clone(&window.input),
            _ => return Ok(Transformed::no(plan)),
        };
        let configure = |mut expr: Expr| {
            let (function, arguments, descending) = match &mut expr {
                Expr::AggregateFunction(call) => {
                    let descending = call.params.order_by.first().is_some_and(|sort| !sort.asc);
                    (&mut call.func, &call.params.args, descending)
                }
                Expr::WindowFunction(call) => match &mut call.fun {
                    // DataFusion's own is quicker when a growing frame is read after every row.
                    WindowFunctionDefinition::AggregateUDF(function)
                        if DigestAggregate::of(function).is_none()
                            && grows(&call.params.window_frame) =>
                    {
                        return Ok(Transformed::no(expr));
                    }
                    WindowFunctionDefinition::AggregateUDF(function) => {
                        (function, &call.params.args, false)
                    }
                    WindowFunctionDefinition::WindowUDF(_) => return Ok(Transformed::no(expr)),
                },
                _ => return Ok(Transformed::no(expr)),
            };
            let site = Site {
                input: &input,
                arguments,
                descending,
            };
            let replacement = site.replacement(function, config)?;
            let changed = replacement
                .map(|replacement| *function = replacement)
                .is_some();
            Ok(Transformed::new(expr, changed, TreeNodeRecursion::Jump))
        };
        plan.map_expressions(|expr| expr.transform_down(configure))
    }
}

/// Gives grouped calls back to DataFusion's own functions if the memory pool is small. It spills batches of
/// many groups, whose states are far larger with ours. A rule cannot see the pool, so the planner calls this.
pub(crate) fn within_pool<'a>(
    plan: &'a LogicalPlan,
    pool: &dyn MemoryPool,
) -> Result<Cow<'a, LogicalPlan>> {
    if !matches!(pool.memory_limit(), MemoryLimit::Finite(..SMALL_POOL)) {
        return Ok(Cow::Borrowed(plan));
    }
    let restore = |mut expr: Expr| {
        // DataFusion's own functions ignore `DISTINCT`.
        if let Expr::AggregateFunction(call) = &mut expr
            && !call.params.distinct
            && let Some(own) =
                DigestAggregate::of(&call.func).and_then(|ours| ours.replaces.clone())
        {
            call.func = own;
            return Ok(Transformed::yes(expr));
        }
        Ok(Transformed::no(expr))
    };
    let restored = plan
        .clone()
        .transform_down_with_subqueries(|plan| match &plan {
            LogicalPlan::Aggregate(aggregate) if !aggregate.group_expr.is_empty() => {
                plan.map_expressions(|expr| expr.transform_down(restore))
            }
            _ => Ok(Transformed::no(plan)),
        });
    Ok(Cow::Owned(restored?.data))
}

/// Where an aggregate is called.
struct Site<'a> {
    input: &'a LogicalPlan,
    arguments: &'a [Expr],
    descending: bool,
}

impl Site<'_> {
    /// What should be called instead, if anything.
    fn replacement(
        &self,
        function: &Arc<AggregateUDF>,
        config: &dyn OptimizerConfig,
    ) -> Result<Option<Arc<AggregateUDF>>> {
        let current = DigestAggregate::of(function);
        let Some(mut ours) = current.cloned().or_else(|| self.stand_in(function)) else {
            return Ok(None);
        };
        let settings = Settings::of(&config.options())?;
        match &ours.replaces {
            // A prepared statement may have been optimised under other settings.
            Some(own) if !settings.rewrite => return Ok(current.map(|_| Arc::clone(own))),
            Some(_) => {}
            None => self.check(&ours)?,
        }
        ours.settings = Some(settings);
        Ok((current != Some(&ours)).then(|| Arc::new(ours.into())))
    }

    fn check(&self, function: &DigestAggregate) -> Result<()> {
        let mut constants = self.arguments.iter().skip(function.kind.columns());
        if let Some(varying) = constants.find(|argument| argument.any_column_refs()) {
            return Err(function.not_constant(varying));
        }
        self.call(function.kind).transpose().map(drop)
    }

    /// The call, unless a constant is not known yet.
    fn call(&self, kind: Kind) -> Option<Result<Call>> {
        let constants = self.arguments.iter().skip(kind.columns()).map(literal);
        let constants: Vec<ScalarValue> = constants.collect::<Option<_>>()?;
        let first = self.arguments.first()?.get_type(self.input.schema()).ok()?;
        Some(Call::new(kind, &first, &constants, false))
    }

    /// Ours for one of DataFusion's functions, if the call is within our limits.
    fn stand_in(&self, function: &Arc<AggregateUDF>) -> Option<DigestAggregate> {
        let own = function.inner();
        let kind = if own.is::<ApproxPercentileCont>() {
            Kind::Percentile
        } else if own.is::<ApproxMedian>() {
            Kind::Median
        } else if own.is::<ApproxPercentileContWithWeight>()
            && is_integer(self.arguments.get(1)?, self.input)
        {
            Kind::WeightedPercentile
        } else {
            return None;
        };
        let first = self.arguments.first()?.get_type(self.input.schema()).ok()?;
        (first.is_floating() && self.call(kind)?.is_ok()).then(|| {
            let mut ours = DigestAggregate::new(kind);
            (ours.replaces, ours.descending) = (Some(Arc::clone(function)), self.descending);
            ours
        })
    }
}

fn grows(frame: &WindowFrame) -> bool {
    frame.start_bound.is_unbounded() && !frame.end_bound.is_unbounded()
}

fn literal(expr: &Expr) -> Option<ScalarValue> {
    match expr {
        Expr::Alias(alias) => literal(&alias.expr),
        _ => expr.as_literal().cloned(),
    }
}

/// Whether a weight was an integer before DataFusion cast it to a float.
fn is_integer(weight: &Expr, input: &LogicalPlan) -> bool {
    let has_integer_type = |expr: &Expr, schema: &DFSchema| {
        expr.get_type(schema).is_ok_and(|found| found.is_integer())
    };
    match (weight, input) {
        (Expr::Alias(alias), _) => is_integer(&alias.expr, input),
        (Expr::Cast(cast), _) => has_integer_type(&cast.expr, input.schema()),
        (Expr::Literal(ScalarValue::Float64(Some(weight)), _), _) => {
            *weight >= 0.0 && weight.fract() == 0.0
        }
        // A cast that several calls share is moved into a projection.
        (Expr::Column(column), LogicalPlan::Projection(projection)) => {
            let index = projection.schema.maybe_index_of_column(column);
            index.is_some_and(|index| is_integer(&projection.expr[index], &projection.input))
        }
        _ => false,
    }
}
