//! Finds the aggregates that [`PercentileExec`] can run.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, InputOrderMode};

use super::shared_digest::shareable;
use super::{PercentileExec, rebuild};
use crate::config::Settings;

#[derive(Debug)]
pub(in crate::percentile) struct UsePercentileExec;

impl PhysicalOptimizerRule for UsePercentileExec {
    fn name(&self) -> &str {
        "use_percentile_exec"
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if !Settings::of(config).is_ok_and(|settings| settings.rewrite) {
            return Ok(plan);
        }
        plan.transform_up(
            |plan| Ok(replace(&plan)?.map_or(Transformed::no(plan), Transformed::yes)),
        )
        .data()
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn replace(plan: &Arc<dyn ExecutionPlan>) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let Some(last) = plan.downcast_ref::<AggregateExec>() else {
        return Ok(None);
    };
    match last.mode() {
        AggregateMode::Single if can_replace(last) => {
            let partial = rebuild(last, AggregateMode::Partial, Arc::clone(last.input()))?;
            let input = Arc::new(PercentileExec::new(partial)?);
            Ok(Some(Arc::new(rebuild(last, AggregateMode::Final, input)?)))
        }
        // The partitions wait for each other, so their consumer must poll them all at once, and
        // nothing but the final aggregate may add to their groups. These two exchanges ensure both.
        AggregateMode::Final | AggregateMode::FinalPartitioned
            if last.input().is::<RepartitionExec>()
                || last.input().is::<CoalescePartitionsExec>() =>
        {
            let partial = last.input().children()[0].downcast_ref::<AggregateExec>();
            let is_replaceable = |partial: &&AggregateExec| {
                *partial.mode() == AggregateMode::Partial && can_replace(partial)
            };
            let Some(partial) = partial.filter(is_replaceable) else {
                return Ok(None);
            };
            let exchange = with_input(
                last.input(),
                Arc::new(PercentileExec::new(partial.clone())?),
            )?;
            with_input(plan, exchange).map(Some)
        }
        _ => Ok(None),
    }
}

fn with_input(
    plan: &Arc<dyn ExecutionPlan>,
    input: Arc<dyn ExecutionPlan>,
) -> Result<Arc<dyn ExecutionPlan>> {
    Arc::clone(plan)
        .map_children(|_| Ok(Transformed::yes(Arc::clone(&input))))
        .data()
}

/// Sorted input is left to DataFusion, which then streams one group at a time.
pub(super) fn can_replace(aggregate: &AggregateExec) -> bool {
    let (aggregates, groups) = (aggregate.aggr_expr(), aggregate.group_expr());
    let keys = &aggregate.properties().eq_properties.schema().fields()[..groups.expr().len()];
    aggregates.iter().any(|call| shareable(call).is_some())
        && aggregates.iter().all(|call| call.order_bys().is_empty())
        && groups.is_single()
        && keys.iter().all(|key| has_plain_equality(key.data_type()))
        && aggregate.limit_options().is_none()
        && *aggregate.input_order_mode() == InputOrderMode::Linear
}

/// Whether keys are equal exactly when their bytes are, as they are not for floats.
fn has_plain_equality(key: &DataType) -> bool {
    match key {
        DataType::Dictionary(_, values) => has_plain_equality(values),
        _ => !(key.is_floating() || key.is_nested() || matches!(key, DataType::RunEndEncoded(..))),
    }
}
