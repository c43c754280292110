//! Wraps a task's operators, so that the session hears of their panics and their work on the GPU.
//!
//! The library takes a stream that panics for one that has ended, and drops metrics of our own type.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Statistics, exec_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use datafusion_distributed::{BroadcastExec, NetworkBoundaryExt};
use futures::StreamExt;

use super::shape::with_children;
use super::{Plan, wire};
use crate::metrics::as_counters;

pub(super) fn watch(plan: Plan) -> Result<Plan> {
    let watch = |node| Ok(Transformed::yes(Watched::plan(node, false)));
    let watch_all = |top: Plan| {
        let top = top.map_children(|input| input.transform_up(watch)).data()?;
        Ok(Transformed::yes(Watched::plan(top, true)))
    };
    let is_shuffle = plan
        .downcast_ref::<RepartitionExec>()
        .is_some_and(|exchange| matches!(exchange.partitioning(), Partitioning::Hash(..)));
    // The library replaces an exchange at the top with its own.
    match is_shuffle || plan.is::<BroadcastExec>() {
        true => plan.map_children(watch_all).data(),
        false => watch_all(plan).data(),
    }
}

#[derive(Debug)]
struct Watched {
    inner: Plan,
    /// Whether its rows go to the network, and so take the types of [`wire`].
    is_sent: bool,
    properties: Arc<PlanProperties>,
}

impl Watched {
    fn plan(inner: Plan, is_sent: bool) -> Plan {
        let mut properties = Arc::clone(inner.properties());
        if is_sent {
            let sent = EquivalenceProperties::new(wire::narrowed(&inner.schema()));
            properties = Arc::new(PlanProperties::clone(&properties).with_eq_properties(sent));
        }
        Arc::new(Self {
            inner,
            is_sent,
            properties,
        })
    }
}

impl DisplayAs for Watched {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt_as(format, f)
    }
}

impl ExecutionPlan for Watched {
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// An exchange is hidden, lest the library take it for the one that it replaces.
    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.inner).filter(|plan| !plan.is::<RepartitionExec>())
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inner.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Self::plan(
            with_children(Arc::clone(&self.inner), children)?,
            self.is_sent,
        ))
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.inner.apply_expressions(visit)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let name = self.name().to_owned();
        let mut batches = self.inner.execute(partition, context)?.boxed();
        // Rows from a task of this same worker have not come through a channel.
        if self.is_sent || self.inner.is_network_boundary() {
            let schema = self.schema();
            batches = batches
                .map(move |batch| wire::convert(batch?, &schema))
                .boxed();
        }
        let batches = AssertUnwindSafe(batches).catch_unwind();
        let batches =
            batches.map(move |batch| batch.unwrap_or_else(|_| exec_err!("{name} panicked")));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.inner.metrics().as_ref().map(as_counters)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.inner.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        arguments: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.inner.statistics_from_inputs(inputs, arguments)
    }
}
