//! The operator of a neighbour join: it holds the base, and streams the queries past it.

pub(crate) mod base;
#[cfg(feature = "proto")]
mod codec;
mod gather;
mod join;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet,
};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, Partitioning, PlanProperties, execute_stream_partitioned,
};
use datafusion_cuda_kernels::neighbors::Search;
use futures::TryStreamExt;
use tokio::sync::mpsc;

use super::knn_join::NAME;
use super::options::{describe, show};
use crate::config::Settings;
use crate::execution::{publish_stats, run_blocking};
use base::{Table, view};
use join::Join;

/// Queries are searched in chunks, which start small so that the first rows come soon, and grow so
/// that a base which does not fit the GPU is sent to it seldom.
const FIRST_CHUNK_ROWS: usize = 1 << 14;
const MOST_CHUNK_ROWS: usize = 1 << 18;
const MOST_CHUNK_BYTES: usize = 128 << 20;
/// A batch that holds vectors or text may be large, so only this many are built at a time.
const WIDE_BATCHES: usize = 4;

/// What a join does. The inputs are laid out as `KnnJoinOperation` says.
#[derive(Debug)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Spec {
    /// Its k may be 0.
    pub search: Search,
    /// How many columns of the queries, and of the base, are the result's.
    pub widths: [usize; 2],
    /// The column of the queries whose one value replaces the search's radius.
    pub radius_column: Option<usize>,
    pub keys: usize,
    #[cfg_attr(feature = "proto", serde(with = "crate::codec::sort_options"))]
    pub ties: Vec<SortOptions>,
    pub condition: Option<Condition>,
    pub nulls: NullDistances,
    pub keep_unmatched: bool,
    #[cfg_attr(feature = "proto", serde(with = "crate::codec::schema"))]
    pub schema: SchemaRef,
    pub settings: Settings,
}

/// In SQL every number is below NaN.
pub(super) fn sql_radius(radius: f64) -> f64 {
    radius.min(f64::INFINITY)
}

/// A predicate over some columns of the result.
#[derive(Debug)]
pub(super) struct Condition {
    pub predicate: Arc<dyn PhysicalExpr>,
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
}

/// Where the pairs rank that have no distance, because a vector is invalid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum NullDistances {
    Skip,
    First,
    Last,
}

/// One partition, since each search already uses every core, or the GPU.
#[derive(Debug)]
pub(super) struct KnnJoinExec {
    queries: Arc<dyn ExecutionPlan>,
    base: Arc<dyn ExecutionPlan>,
    spec: Arc<Spec>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl KnnJoinExec {
    pub fn try_new(inputs: Vec<Arc<dyn ExecutionPlan>>, spec: Arc<Spec>) -> Result<Self> {
        let [queries, base] = take_function_args(NAME, inputs)?;
        let (emission, boundedness) = match base.boundedness() {
            unbounded if unbounded.is_unbounded() => (EmissionType::Final, unbounded),
            _ => (queries.pipeline_behavior(), queries.boundedness()),
        };
        let equivalences = EquivalenceProperties::new(Arc::clone(&spec.schema));
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(1),
            emission,
            boundedness,
        );
        Ok(Self {
            queries,
            base,
            spec,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

impl DisplayAs for KnnJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Spec {
            search,
            keys,
            condition,
            keep_unmatched,
            ..
        } = &*self.spec;
        let mut items = vec!["algorithm=exact".to_owned()];
        items.extend(describe(search, *keys));
        items.extend((condition.iter()).map(|condition| format!("filter={}", condition.predicate)));
        items.extend(keep_unmatched.then(|| "keep_unmatched=true".into()));
        show(self.name(), &items, format, f)
    }
}

impl ExecutionPlan for KnnJoinExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.queries, &self.base]
    }

    /// The base's partitions are read apart and joined in their order, so that ties fall alike every time.
    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![
            Distribution::SinglePartition,
            Distribution::UnspecifiedDistribution,
        ])
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; 2]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let condition = self.spec.condition.as_ref();
        condition.map_or(Ok(TreeNodeRecursion::Continue), |condition| {
            visit(&condition.predicate)
        })
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::try_new(children, Arc::clone(&self.spec))?))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let queries = self.queries.execute(partition, Arc::clone(&context))?;
        let base = execute_stream_partitioned(Arc::clone(&self.base), Arc::clone(&context))?;
        let is_narrow = self
            .schema()
            .fields()
            .iter()
            .all(|field| field.data_type().is_primitive());
        let wave = if is_narrow {
            4 * rayon::current_num_threads()
        } else {
            WIDE_BATCHES
        };
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema(), wave);
        let summary = || MetricBuilder::new(&self.metrics).with_type(MetricType::Summary);
        summary().gauge("estimated_recall", partition).set(1);
        let join = Join {
            spec: Arc::clone(&self.spec),
            job: self.spec.settings.job(),
            batch_size: context.session_config().batch_size(),
            wave,
            output: stream.tx(),
            baseline: BaselineMetrics::new(&self.metrics, partition),
            invalid: summary().counter("invalid_vectors", partition),
            reservation: MemoryConsumer::new(self.name()).register(context.memory_pool()),
        };
        publish_stats(&join.job, &self.metrics);

        let (sender, chunks) = mpsc::channel(1);
        let is_unbounded = self.queries.boundedness().is_unbounded();
        stream.spawn(send_chunks(
            queries,
            Arc::clone(&self.spec),
            is_unbounded,
            sender,
        ));
        stream.spawn(async move {
            let base = Table::collect(base, join.spec.search.metric, &join.reservation).await?;
            run_blocking(&join.job.clone(), move |_| join.run(base, chunks)).await
        });
        Ok(stream.build())
    }
}

/// An unbounded input may pause for any time, so each of its batches is a chunk.
async fn send_chunks(
    mut queries: SendableRecordBatchStream,
    spec: Arc<Spec>,
    is_unbounded: bool,
    sender: mpsc::Sender<Table>,
) -> Result<()> {
    let mut rows = FIRST_CHUNK_ROWS;
    let mut chunk = Table::default();
    while let Some(batch) = queries.try_next().await? {
        chunk.push(view(batch, spec.search.metric)?);
        if is_unbounded || chunk.len() >= rows || chunk.vector_bytes() >= MOST_CHUNK_BYTES {
            rows = MOST_CHUNK_ROWS.min(2 * rows);
            if sender.send(std::mem::take(&mut chunk)).await.is_err() {
                return Ok(());
            }
        }
    }
    // If the join has ended, its own task says why.
    sender.send(chunk).await.ok();
    Ok(())
}
