//! The operator of a neighbour join: it holds the base, and streams the queries past it.

pub(crate) mod answers;
#[cfg(feature = "proto")]
mod codec;
pub(crate) mod finder;
mod gather;
mod join;
mod plain;
#[cfg(feature = "distributed")]
mod shard;
mod tally;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{TreeNodeIterator, TreeNodeRecursion};
use datafusion::common::utils::take_function_args;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::common::spawn_buffered;
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, Partitioning, PlanProperties, execute_stream_partitioned,
};
use datafusion_cuda_kernels::index::{Algorithm, Request};
use datafusion_cuda_kernels::neighbors::Search;
use futures::future::{ready, try_join};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::knn_join::NAME;
use super::options::{describe, show};
use crate::config::Settings;
use crate::execution::{run_blocking, task_of};
use crate::index::IndexBase;
use crate::metrics::publish_stats;
use crate::table::{Table, view};
use join::Join;
use tally::Tally;

/// Queries are searched in chunks, which start small so that the first rows come soon, and grow so
/// that a base which does not fit the GPU is sent to it seldom.
const FIRST_CHUNK_ROWS: usize = 1 << 14;
const MOST_CHUNK_ROWS: usize = 1 << 18;
const MOST_CHUNK_BYTES: usize = 128 << 20;
/// A batch that holds vectors or text may be large, so only this many are built at a time.
const WIDE_BATCHES: usize = 4;

/// What a join does. The inputs are laid out as `KnnJoinOperation` says.
#[derive(Debug, Clone)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Spec {
    pub function: Function,
    /// Its k may be 0.
    pub search: Search,
    pub recall: f64,
    pub algorithm: Algorithm,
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

impl Spec {
    fn request(&self) -> Request {
        Request {
            search: self.search,
            recall: self.recall,
            algorithm: self.algorithm,
        }
    }
}

/// The function that errors name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Function {
    KnnJoin,
    AnnSearch,
}

impl Function {
    pub fn name(self) -> &'static str {
        match self {
            Self::KnnJoin => NAME,
            Self::AnnSearch => "ann_search",
        }
    }
}

/// In SQL every number is below NaN.
pub(super) fn sql_radius(radius: f64) -> f64 {
    radius.min(f64::INFINITY)
}

/// A predicate over some columns of the result.
#[derive(Debug, Clone)]
pub(crate) struct Condition {
    pub predicate: Arc<dyn PhysicalExpr>,
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
}

/// Where the pairs rank that have no distance, because a vector is invalid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum NullDistances {
    Skip,
    First,
    Last,
}

#[derive(Debug, Clone)]
pub(super) enum Base {
    Plan(Arc<dyn ExecutionPlan>),
    Index(IndexBase),
}

/// One partition, since each search already uses every core, or the GPU.
#[derive(Debug)]
pub(crate) struct KnnJoinExec {
    queries: Arc<dyn ExecutionPlan>,
    base: Base,
    spec: Arc<Spec>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl KnnJoinExec {
    pub(super) fn new(queries: Arc<dyn ExecutionPlan>, base: Base, spec: Arc<Spec>) -> Self {
        let (emission, boundedness) = match &base {
            Base::Plan(base) if base.boundedness().is_unbounded() => {
                (EmissionType::Final, base.boundedness())
            }
            _ => (queries.pipeline_behavior(), queries.boundedness()),
        };
        let equivalences = EquivalenceProperties::new(Arc::clone(&spec.schema));
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(1),
            emission,
            boundedness,
        );
        Self {
            queries,
            base,
            spec,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// How many queries the plan foresees, where that may decide whether to build a segment.
    fn expected_queries(&self) -> Result<usize> {
        if self.spec.algorithm != Algorithm::Auto {
            return Ok(0);
        }
        let statistics =
            StatisticsContext::new().compute(self.queries.as_ref(), &StatisticsArgs::new())?;
        Ok(match statistics.num_rows {
            Precision::Exact(rows) => rows,
            _ => 0,
        })
    }
}

impl DisplayAs for KnnJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Spec {
            search,
            recall,
            algorithm,
            keys,
            condition,
            keep_unmatched,
            ..
        } = &*self.spec;
        let mut items = vec![format!("algorithm={}", algorithm.name())];
        items.extend((*algorithm != Algorithm::Exact).then(|| format!("recall={recall}")));
        items.extend(describe(search, *keys));
        items.extend((condition.iter()).map(|condition| format!("filter={}", condition.predicate)));
        items.extend(keep_unmatched.then(|| "keep_unmatched=true".into()));
        if let Base::Index(IndexBase {
            snapshot, filter, ..
        }) = &self.base
        {
            items.push(format!("index={}", snapshot.definition.location));
            items.extend(filter.iter().map(|filter| format!("index_filter={filter}")));
        }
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
        match &self.base {
            Base::Plan(base) => vec![&self.queries, base],
            Base::Index(_) => vec![&self.queries],
        }
    }

    /// The base's partitions are read apart and joined in their order, so that ties fall alike every time.
    /// An approximate search is calibrated on each chunk, so it reads its queries in a set order too.
    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        let is_exact = self.spec.algorithm == Algorithm::Exact;
        let mut distributions = match is_exact || self.queries.boundedness().is_unbounded() {
            true => vec![Distribution::SinglePartition],
            false => Vec::new(),
        };
        distributions.resize(self.children().len(), Distribution::UnspecifiedDistribution);
        InputDistributionRequirements::new(distributions)
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children().len()]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let mut exprs = Vec::from_iter(
            self.spec
                .condition
                .iter()
                .map(|condition| &condition.predicate),
        );
        if let Base::Index(base) = &self.base {
            exprs.extend(base.filter.iter().chain(&base.columns));
        }
        exprs.into_iter().apply_until_stop(visit)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (queries, base) = match &self.base {
            Base::Plan(_) => take_function_args(NAME, children)
                .map(|[queries, base]| (queries, Base::Plan(base)))?,
            index => {
                take_function_args(NAME, children).map(|[queries]| (queries, index.clone()))?
            }
        };
        Ok(Arc::new(Self::new(queries, base, Arc::clone(&self.spec))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let queries = execute_stream_partitioned(Arc::clone(&self.queries), Arc::clone(&context))?;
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
        let (output, mut batches) = mpsc::channel(wave);
        let join = Join {
            spec: Arc::clone(&self.spec),
            job: self.spec.settings.job(),
            batch_size: context.session_config().batch_size(),
            wave,
            output,
            baseline: BaselineMetrics::new(&self.metrics, partition),
            tally: Tally::new(&self.metrics),
            reservation: MemoryConsumer::new(self.name()).register(context.memory_pool()),
        };
        publish_stats(&join.job, &self.metrics);

        let (sender, chunks) = mpsc::channel(1);
        let is_unbounded = self.queries.boundedness().is_unbounded();
        let read = send_chunks(queries, Arc::clone(&self.spec), is_unbounded, sender);
        let search = match self.base.clone() {
            Base::Plan(base) => {
                let (base, expected) = (
                    execute_stream_partitioned(base, context)?,
                    self.expected_queries()?,
                );
                async move {
                    let base =
                        Table::collect(base, join.spec.search.metric, &join.reservation).await?;
                    run_blocking(&join.job.clone(), move |_| {
                        join.run_on_table(base, expected, chunks)
                    })
                    .await
                }
                .boxed()
            }
            Base::Index(base) => async move {
                let contents = base.snapshot.contents_of(task_of(&context)).await?;
                run_blocking(&join.job.clone(), move |_| {
                    join.run_on_index(&base, &contents, chunks)
                })
                .await
            }
            .boxed(),
        };
        // The consumer's own task drives both, since waking another takes as long as a small search.
        let failure = stream::once(try_join(read, search))
            .filter_map(|outcome| ready(outcome.err().map(Err)));
        let batches = stream::select(
            failure,
            stream::poll_fn(move |task| batches.poll_recv(task)),
        );
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}

/// Takes a batch from each partition in turn. An unbounded input may pause for any time, so each of its
/// batches is a chunk.
async fn send_chunks(
    partitions: Vec<SendableRecordBatchStream>,
    spec: Arc<Spec>,
    is_unbounded: bool,
    sender: mpsc::Sender<Table>,
) -> Result<()> {
    let mut partitions = VecDeque::from(partitions);
    if partitions.len() > 1 {
        partitions = partitions
            .into_iter()
            .map(|partition| spawn_buffered(partition, 1))
            .collect();
    }
    let mut rows = FIRST_CHUNK_ROWS;
    let mut chunk = Table::default();
    while let Some(mut partition) = partitions.pop_front() {
        let Some(batch) = partition.try_next().await? else {
            continue;
        };
        partitions.push_back(partition);
        chunk.push(view(batch, spec.search.metric)?);
        if is_unbounded || chunk.len() >= rows || chunk.vector_bytes() >= MOST_CHUNK_BYTES {
            rows = MOST_CHUNK_ROWS.min(2 * rows);
            if sender.send(std::mem::take(&mut chunk)).await.is_err() {
                return Ok(());
            }
        }
    }
    // If the join has ended, it says why.
    sender.send(chunk).await.ok();
    Ok(())
}
