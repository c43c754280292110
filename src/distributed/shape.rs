//! Rewrites a plan so that it stays right when each stage runs as several tasks.
//!
//! A task runs the whole of its stage on a share of the stage's inputs. So one partition is no longer
//! all the rows, unless it was gathered from the tasks.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{Distribution, ExecutionPlanProperties};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::BroadcastExec;

use super::placement::Cluster;
use super::{Plan, join};
use crate::graph::exec::GraphExec;

pub(super) fn shape(plan: Plan, config: &SessionConfig) -> Result<Plan> {
    let cluster = Cluster::of(config)?;
    let rewrite = |plan: Plan| {
        if let Some(joined) = join::spread(&plan, &cluster)? {
            return Ok(joined);
        }
        if let Some(graph) = plan.downcast_ref::<GraphExec>()
            && graph.divides()
            && cluster.graph_tasks(plan.children()[0]) > 1
        {
            let rows = broadcast(Arc::clone(plan.children()[0]));
            return with_children(plan, vec![rows]);
        }
        if let Some(sort) = plan.downcast_ref::<SortExec>()
            && !sort.preserve_partitioning()
            && !is_gathered(sort.input())
        {
            let merge =
                SortPreservingMergeExec::new(sort.expr().clone(), sorted_in_each_task(sort));
            return Ok(Arc::new(merge.with_fetch(sort.fetch())));
        }
        gather_inputs(plan)
    };
    let plan = plan
        .transform_up(|plan| rewrite(plan).map(Transformed::yes))
        .data()?;
    Ok(gather(plan))
}

fn sorted_in_each_task(sort: &SortExec) -> Plan {
    let sorted = SortExec::new(sort.expr().clone(), Arc::clone(sort.input()));
    Arc::new(
        sorted
            .with_preserve_partitioning(true)
            .with_fetch(sort.fetch()),
    )
}

/// DataFusion adds no exchange for an input that has one partition, whatever the operator needs.
fn gather_inputs(plan: Plan) -> Result<Plan> {
    let needs = plan.input_distribution_requirements().into_per_child();
    let input = |(child, need): (&Plan, Distribution)| match need {
        Distribution::UnspecifiedDistribution => Arc::clone(child),
        _ => gather(Arc::clone(child)),
    };
    let children = plan.children().into_iter().zip(needs).map(input).collect();
    with_children(plan, children)
}

/// If the plan has one partition, makes that hold the rows of all tasks.
fn gather(plan: Plan) -> Plan {
    if plan.output_partitioning().partition_count() != 1 || is_gathered(&plan) {
        return plan;
    }
    match plan.output_ordering().cloned() {
        Some(order) => Arc::new(SortPreservingMergeExec::new(order, plan)),
        None => Arc::new(CoalescePartitionsExec::new(plan)),
    }
}

/// Whether the operator takes its rows from all the tasks below it, and so runs as one task.
pub(super) fn gathers(plan: &Plan) -> bool {
    (plan.is::<CoalescePartitionsExec>() || plan.is::<SortPreservingMergeExec>())
        && !is_broadcast(plan)
}

fn is_gathered(plan: &Plan) -> bool {
    let is_exchange = plan.is::<RepartitionExec>() || plan.is::<BroadcastExec>();
    gathers(plan) || !is_exchange && matches!(plan.children()[..], [input] if is_gathered(input))
}

/// Gives every task of the consumer all the rows.
pub(super) fn broadcast(plan: Plan) -> Plan {
    Arc::new(BroadcastExec::new(plan, 1))
}

pub(super) fn is_broadcast(plan: &Plan) -> bool {
    plan.is::<BroadcastExec>()
        || plan.is::<CoalescePartitionsExec>() && is_broadcast(plan.children()[0])
}

pub(super) fn with_children(plan: Plan, children: Vec<Plan>) -> Result<Plan> {
    replace_children_if_necessary(plan, children)
}
