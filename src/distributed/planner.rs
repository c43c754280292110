//! Hands `datafusion_distributed` the parts of a plan that can be spread, and leaves the rest here.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::display::{PlanType, StringifiedPlan};
use datafusion::common::format::ExplainFormat;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{config_err, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::{Explain, LogicalPlan, WriteOp};
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::explain::ExplainExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, displayable};
use datafusion_distributed::{
    DistributedConfig, DistributedExec, NetworkBoundaryExt, NetworkShuffleExec,
    SessionStateBuilderExt,
};

use super::lossy::reads_json_array;
use super::placement::memory_bytes;
use super::shape::{shape, with_children};
use super::{Plan, envelope};
use crate::config::{Distribute, Settings};

/// The session's own planner, whose plans are then spread.
#[derive(Debug)]
pub(super) struct Spreading(pub Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for Spreading {
    async fn create_physical_plan(
        &self,
        logical: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let plan = self.0.create_physical_plan(logical, session).await?;
        if Settings::of(session.config_options())?.distribute == Distribute::Never
            || reads_json_array(logical)?
        {
            return Ok(plan);
        }
        if DistributedConfig::from_session_config(session.config())?.dynamic_task_count {
            return config_err!("datafusion-cuda needs distributed.dynamic_task_count to be false");
        }
        match (logical, plan.downcast_ref::<ExplainExec>()) {
            (LogicalPlan::Explain(explain), Some(shown)) => {
                Ok(self.explain(explain, shown, session).await?.unwrap_or(plan))
            }
            _ if plan.is::<AnalyzeExec>() => {
                let input = spread(Arc::clone(plan.children()[0]), true, session).await?;
                let is_whole = input.is::<DistributedExec>();
                let plan = with_children(plan, vec![input])?;
                // This swaps in an operator that gathers the workers' metrics.
                if is_whole {
                    cut_into_stages(plan, session).await
                } else {
                    Ok(plan)
                }
            }
            _ => spread(plan, true, session).await,
        }
    }
}

impl Spreading {
    /// DataFusion explains a plan without asking the query planner, so its last text is replaced.
    async fn explain(
        &self,
        explain: &Explain,
        shown: &ExplainExec,
        session: &dyn Session,
    ) -> Result<Option<Plan>> {
        let mut texts = shown.stringified_plans().to_vec();
        let is_final = |text: &&mut StringifiedPlan| text.plan_type == PlanType::FinalPhysicalPlan;
        // Some tables change their rows while these are planned.
        let changes_rows = matches!(&*explain.plan,
            LogicalPlan::Dml(dml) if matches!(dml.op, WriteOp::Update | WriteOp::Delete));
        let Some(text) = texts.iter_mut().find(is_final).filter(|_| !changes_rows) else {
            return Ok(None);
        };
        let plan = self.create_physical_plan(&explain.plan, session).await?;
        let options = &session.config_options().explain;
        let plan = displayable(&*plan)
            .set_show_statistics(explain.show_statistics.unwrap_or(options.show_statistics))
            .set_show_schema(options.show_schema)
            .set_tree_maximum_render_width(options.tree_maximum_render_width);
        text.plan = Arc::new(match explain.explain_format {
            ExplainFormat::Tree => plan.tree_render().to_string(),
            _ => plan.indent(explain.verbose).to_string(),
        });
        Ok(Some(Arc::new(ExplainExec::new(
            shown.schema(),
            texts,
            shown.verbose(),
        ))))
    }
}

/// Spreads the whole plan if it can, and else the largest parts of it. A spread plan has one
/// partition, so a plan with several is taken only if its consumer `takes_one`.
async fn spread(plan: Plan, takes_one: bool, session: &dyn Session) -> Result<Plan> {
    // A recursive query runs its inputs many times, which a stage cannot. Rows in memory would only come back.
    if plan.is::<RecursiveQueryExec>() || memory_bytes(&plan) > 0 {
        return Ok(plan);
    }
    // Subqueries run first, each as a query of its own, so that workers get their values.
    let stays =
        |node: &Plan| Ok(node.is::<ScalarSubqueryExec>() || node.is::<RecursiveQueryExec>());
    if (takes_one || plan.output_partitioning().partition_count() == 1) && !plan.exists(stays)? {
        // The library fails on some inputs that it cannot divide.
        match cut_into_stages(shape(Arc::clone(&plan), session.config())?, session).await {
            Ok(staged) if !staged.is::<DistributedExec>() => return Ok(plan),
            Ok(staged) if can_run(&staged, session)? => return Ok(staged),
            _ => {}
        }
    }
    let mut children = Vec::new();
    for (index, child) in plan.children().into_iter().enumerate() {
        let takes_one = plan.is::<CoalescePartitionsExec>()
            || plan.is::<ScalarSubqueryExec>() && (takes_one || index > 0);
        children.push(Box::pin(spread(Arc::clone(child), takes_one, session)).await?);
    }
    with_children(plan, children)
}

/// Whether each stage can be sent, and no operator counts on an order that the network would lose.
fn can_run(plan: &Plan, session: &dyn Session) -> Result<bool> {
    let is_unfit = |node: &Plan| {
        let stage = node
            .as_network_boundary()
            .and_then(|boundary| boundary.input_stage().local_plan());
        Ok(
            stage.is_some_and(|stage| !envelope::can_send(stage, session.config()))
                || node.is::<NetworkShuffleExec>() && node.output_ordering().is_some(),
        )
    };
    Ok(!plan.exists(is_unfit)?)
}

/// The library offers its planning only as a wrapper around a query planner.
async fn cut_into_stages(plan: Plan, session: &dyn Session) -> Result<Plan> {
    let planner = SessionStateBuilder::new()
        .with_query_planner(Arc::new(Planned(plan)))
        .with_distributed_planner()
        .query_planner()
        .take()
        .ok_or_else(|| internal_datafusion_err!("datafusion-distributed added no planner"))?;
    planner
        .create_physical_plan(&LogicalPlan::default(), session)
        .await
}

#[derive(Debug)]
struct Planned(Plan);

#[async_trait]
impl QueryPlanner for Planned {
    async fn create_physical_plan(&self, _: &LogicalPlan, _: &dyn Session) -> Result<Plan> {
        Ok(Arc::clone(&self.0))
    }
}
