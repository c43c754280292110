//! Runs an aggregate that trains on a thread that may block, where it can be cancelled.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, AggregateOutputMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_cuda_kernels::device::Job;
use futures::future::{Either, select};
use futures::stream::{self, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::train::Train;
use crate::config::Settings;
use crate::execution::run_blocking;
use crate::metrics::publish_stats;

thread_local! {
    /// An accumulator is told nothing of its query, so [`TrainExec`] leaves the job on its thread.
    static CURRENT_JOB: RefCell<Option<Job>> = const { RefCell::new(None) };
}

/// The job of the query that this thread is training for, or else one with the default settings.
pub(super) fn current_job() -> Job {
    CURRENT_JOB
        .with_borrow(Clone::clone)
        .unwrap_or_else(|| Settings::default().job())
}

#[derive(Debug)]
pub(super) struct TrainOffTheWorkers;

impl PhysicalOptimizerRule for TrainOffTheWorkers {
    fn name(&self) -> &str {
        "train_off_the_workers"
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let wrap = |plan: Arc<dyn ExecutionPlan>| {
            let aggregate = plan.downcast_ref::<AggregateExec>();
            let Some(aggregate) = aggregate
                .filter(|aggregate| aggregate.mode().output_mode() == AggregateOutputMode::Final)
            else {
                return Ok(Transformed::no(plan));
            };
            let mut trains = false;
            for call in aggregate.aggr_expr() {
                if let Some(train) = call.fun().inner().downcast_ref::<Train>() {
                    // A bad option is then a planning error.
                    train.options(&call.expressions())?;
                    trains = true;
                }
            }
            if !trains {
                return Ok(Transformed::no(plan));
            }
            let input = in_one_stage(aggregate)?.unwrap_or(plan);
            let (settings, metrics) = (Settings::of(config)?, ExecutionPlanMetricsSet::new());
            Ok(Transformed::yes(Arc::new(TrainExec {
                input,
                settings,
                metrics,
            }) as _))
        };
        plan.transform_up(wrap).data()
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// An aggregate without groups, less its partial stage, which would only copy the rows.
fn in_one_stage(last: &AggregateExec) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let gathered = last
        .input()
        .downcast_ref::<CoalescePartitionsExec>()
        .filter(|_| last.group_expr().is_true_no_grouping());
    let partial = gathered.and_then(|gathered| gathered.input().downcast_ref::<AggregateExec>());
    let is_plain = |partial: &&AggregateExec| {
        *partial.mode() == AggregateMode::Partial
            && partial
                .aggr_expr()
                .iter()
                .all(|call| call.order_bys().is_empty())
    };
    let Some(partial) = partial.filter(is_plain) else {
        return Ok(None);
    };
    Ok(Some(Arc::new(AggregateExec::try_new(
        AggregateMode::Single,
        partial.group_expr().clone(),
        partial.aggr_expr().to_vec(),
        partial.filter_expr().to_vec(),
        Arc::new(CoalescePartitionsExec::new(Arc::clone(partial.input()))),
        partial.input_schema(),
    )?)))
}

#[derive(Debug)]
pub(super) struct TrainExec {
    input: Arc<dyn ExecutionPlan>,
    settings: Settings,
    metrics: ExecutionPlanMetricsSet,
}

#[cfg(feature = "proto")]
impl crate::codec::Portable for TrainExec {
    type Spec = Settings;

    fn spec(&self) -> Result<impl serde::Serialize> {
        Ok(&self.settings)
    }

    fn from_spec(settings: Settings, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Self> {
        let [input] = datafusion::common::utils::take_function_args("TrainExec", inputs)?;
        Ok(Self {
            input,
            settings,
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

impl DisplayAs for TrainExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "TrainExec: algorithm=histogram-gbdt, device={}",
            self.settings.device
        )
    }
}

impl ExecutionPlan for TrainExec {
    fn name(&self) -> &str {
        "TrainExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (input, settings) = (Arc::clone(&children[0]), self.settings.clone());
        Ok(Arc::new(Self {
            input,
            settings,
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let job = self.settings.job();
        publish_stats(&job, &self.metrics);
        let next = move |mut input: SendableRecordBatchStream| {
            let job = job.clone();
            async move {
                // Dropping this wakes the thread, if it is still waiting for rows.
                let (_wanted, unwanted) = oneshot::channel::<()>();
                let runtime = Handle::current();
                let poll = move |job: &Job| {
                    CURRENT_JOB.set(Some(job.clone()));
                    let batch = match runtime.block_on(select(input.next(), unwanted)) {
                        Either::Left((batch, _)) => batch,
                        Either::Right(_) => None,
                    };
                    CURRENT_JOB.set(None);
                    Ok(batch.transpose()?.map(|batch| (batch, input)))
                };
                run_blocking(&job, poll).await
            }
        };
        let batches = stream::try_unfold(self.input.execute(partition, context)?, next);
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
