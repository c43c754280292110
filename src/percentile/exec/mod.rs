//! A partial aggregate whose partitions finish their percentiles together.
//!
//! DataFusion's partial aggregate would send every uncut row to the final one. Here the partitions
//! number their groups alike, leave the rows where they are, and meet at the end. Each group's
//! result then goes out once, as a state that the final aggregate only passes on. Other aggregates
//! in the query go out as their usual partial states.
//!
//! As one of several tasks, it sees only some of each group's rows. Its partitions still meet, but then
//! give out one ordinary state for each group.
//!
//! This operator cannot spill. When the memory pool refuses it, every partition gives out ordinary
//! states instead, and leaves the rest of its input to DataFusion's own partial aggregate.

mod keys;
mod others;
mod partition;
mod rule;
mod run;
mod shared_digest;
mod short_keys;

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use datafusion::common::Statistics;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use parking_lot::Mutex;

pub(super) use self::rule::UsePercentileExec;
use self::run::Run;
use self::shared_digest::SharedDigest;
use crate::execution::task_of;

#[derive(Debug)]
pub(crate) struct PercentileExec {
    /// The partial aggregate that this replaces, and whose schema and properties it has.
    partial: Arc<AggregateExec>,
    digests: Arc<[SharedDigest]>,
    /// The execution that partitions are joining, and which of them have.
    joining: Mutex<(Weak<Run>, Vec<bool>)>,
    metrics: ExecutionPlanMetricsSet,
}

impl PercentileExec {
    fn new(partial: AggregateExec) -> Result<Self> {
        Ok(Self {
            digests: SharedDigest::all_of(&partial)?.into(),
            partial: Arc::new(partial),
            joining: Mutex::default(),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// The operator that was serialised as this partial aggregate.
    #[cfg(feature = "distributed")]
    pub fn in_place_of(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(match plan.downcast_ref::<AggregateExec>() {
            Some(partial) if rule::can_replace(partial) => Arc::new(Self::new(partial.clone())?),
            _ => plan,
        })
    }

    fn join(&self, partition: usize, context: &Arc<TaskContext>) -> Result<Arc<Run>> {
        let (current, joined) = &mut *self.joining.lock();
        let run = match current.upgrade() {
            Some(run) if joined.get(partition) == Some(&false) => run,
            _ => {
                let run = Arc::new(Run::new(self, task_of(context).count)?);
                (*current, *joined) = (Arc::downgrade(&run), vec![false; run.partitions]);
                run
            }
        };
        joined
            .get_mut(partition)
            .into_iter()
            .for_each(|joined| *joined = true);
        run.joined.fetch_add(1, Relaxed);
        Ok(run)
    }
}

/// The same aggregate in another mode or over another input.
fn rebuild(
    aggregate: &AggregateExec,
    mode: AggregateMode,
    input: Arc<dyn ExecutionPlan>,
) -> Result<AggregateExec> {
    let (groups, filters) = match mode {
        AggregateMode::Final => (
            aggregate.group_expr().as_final(),
            vec![None; aggregate.aggr_expr().len()],
        ),
        _ => (
            aggregate.group_expr().clone(),
            aggregate.filter_expr().to_vec(),
        ),
    };
    AggregateExec::try_new(
        mode,
        groups,
        aggregate.aggr_expr().to_vec(),
        filters,
        input,
        aggregate.input_schema(),
    )
}

impl DisplayAs for PercentileExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let keys = self
            .partial
            .group_expr()
            .expr()
            .iter()
            .map(|(key, _)| key.to_string());
        let names = self
            .partial
            .aggr_expr()
            .iter()
            .map(|aggregate| aggregate.name());
        let fields = [
            "algorithm=t-digest".to_owned(),
            format!(
                "device={}",
                self.digests
                    .first()
                    .map(|digest| digest.settings.device)
                    .unwrap_or_default()
            ),
            format!("digests={}", self.digests.len()),
            format!("gby=[{}]", keys.collect::<Vec<_>>().join(", ")),
            format!("aggr=[{}]", names.collect::<Vec<_>>().join(", ")),
        ];
        match format {
            DisplayFormatType::TreeRender => f.write_str(&fields.join("\n")),
            _ => write!(f, "PercentileExec: {}", fields.join(", ")),
        }
    }
}

impl ExecutionPlan for PercentileExec {
    fn name(&self) -> &str {
        "PercentileExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.partial.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.partial.children()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let partial = rebuild(
            &self.partial,
            AggregateMode::Partial,
            Arc::clone(&children[0]),
        )?;
        Ok(match rule::can_replace(&partial) {
            true => Arc::new(Self::new(partial)?),
            false => Arc::new(partial),
        })
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.partial.apply_expressions(visit)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        partition::execute(
            self.join(partition, &context)?,
            partition,
            context,
            &self.metrics,
        )
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    /// Whoever reads the plan may run each partition in a process of its own, where they could not meet.
    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        context: &datafusion::physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto::protobuf::PhysicalPlanNode>> {
        self.partial.try_to_proto(context)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.partial.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        arguments: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let statistics = self.partial.statistics_from_inputs(inputs, arguments)?;
        Ok(Arc::new(Arc::unwrap_or_clone(statistics).to_inexact()))
    }
}
