//! Holds the base, and streams the queries past it in bands whose matrices have a bounded size.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanBufferBuilder, Float32Array, LargeListArray, RecordBatch,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet,
    RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, EmptyRecordBatchStream, ExecutionPlan,
    ExecutionPlanProperties, InputDistributionRequirements, Partitioning, PlanProperties,
};
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::distance::{Distances, Metric, Pairwise};
use futures::{TryStreamExt, stream};

use super::NAME;
use super::base::{Base, Unsorted};
use crate::config::Settings;
use crate::execution::{failure, run_blocking};
use crate::metrics::publish_stats;
use crate::vector::VectorColumn;

/// The cells of one output batch, unless one row has more: enough to keep every copying thread busy.
const BAND_CELLS: usize = 32 << 20;

/// All rows come from the first partition, since each band already uses every core, or the GPU. The
/// others are empty. Without them DataFusion would repartition, and so join bands into huge batches.
#[derive(Debug)]
pub(super) struct PairwiseDistancesExec {
    queries: Arc<dyn ExecutionPlan>,
    base: Arc<dyn ExecutionPlan>,
    metric: Metric,
    settings: Settings,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl PairwiseDistancesExec {
    pub fn try_new(
        inputs: Vec<Arc<dyn ExecutionPlan>>,
        schema: SchemaRef,
        metric: Metric,
        settings: Settings,
        partitions: usize,
    ) -> Result<Self> {
        let [queries, base] = take_function_args(NAME, inputs)?;
        let (emission, boundedness) = match base.boundedness() {
            unbounded if unbounded.is_unbounded() => (EmissionType::Final, unbounded),
            _ => (queries.pipeline_behavior(), queries.boundedness()),
        };
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(partitions),
            emission,
            boundedness,
        );
        Ok(Self {
            queries,
            base,
            metric,
            settings,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

#[cfg(feature = "proto")]
impl crate::codec::Portable for PairwiseDistancesExec {
    type Spec = (crate::codec::EncodedSchema, Metric, Settings, usize);

    fn spec(&self) -> Result<impl serde::Serialize> {
        let schema = crate::codec::EncodedSchema(self.schema());
        let partitions = self.properties.partitioning.partition_count();
        Ok((schema, self.metric, &self.settings, partitions))
    }

    fn from_spec(spec: Self::Spec, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Self> {
        let (schema, metric, settings, partitions) = spec;
        Self::try_new(inputs, schema.0, metric, settings, partitions)
    }
}

impl DisplayAs for PairwiseDistancesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(f, "metric={}", self.metric)
    }
}

impl ExecutionPlan for PairwiseDistancesExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.queries, &self.base]
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![Distribution::SinglePartition; 2])
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::try_new(
            children,
            self.schema(),
            self.metric,
            self.settings.clone(),
            self.properties.partitioning.partition_count(),
        )?))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if partition > 0 {
            return Ok(Box::pin(EmptyRecordBatchStream::new(self.schema())));
        }
        let queries = self.queries.execute(partition, Arc::clone(&context))?;
        let base = self.base.execute(partition, Arc::clone(&context))?;
        let work = Work {
            metric: self.metric,
            schema: self.schema(),
            job: self.settings.job(),
            baseline: BaselineMetrics::new(&self.metrics, partition),
            invalid: MetricBuilder::new(&self.metrics)
                .with_type(MetricType::Summary)
                .counter("invalid_vectors", partition),
            reservation: MemoryConsumer::new(self.name()).register(context.memory_pool()),
        };
        publish_stats(&work.job, &self.metrics);
        let bands = stream::once(Bands::start(work, queries, base))
            .map_ok(|bands| stream::try_unfold(bands, Bands::next));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            bands.try_flatten(),
        )))
    }
}

struct Work {
    metric: Metric,
    schema: SchemaRef,
    job: Job,
    baseline: BaselineMetrics,
    invalid: Count,
    /// The base, and the band being computed.
    reservation: MemoryReservation,
}

struct Bands {
    work: Work,
    pairwise: Pairwise<Base>,
    queries: SendableRecordBatchStream,
    /// The queries that have arrived and are not yet answered.
    waiting: RecordBatch,
}

impl Bands {
    async fn start(
        work: Work,
        queries: SendableRecordBatchStream,
        base: SendableRecordBatchStream,
    ) -> Result<Self> {
        let base = Unsorted::collect(base, work.metric, &work.reservation).await?;
        run_blocking(&work.job.clone(), move |_| {
            let time = work.baseline.elapsed_compute().clone();
            let _timer = time.timer();
            let pairwise = Pairwise::new(work.metric, base.sort()?).map_err(failure(NAME))?;
            work.invalid.add(count_invalid(pairwise.valid()));
            Ok(Self {
                work,
                pairwise,
                waiting: RecordBatch::new_empty(queries.schema()),
                queries,
            })
        })
        .await
    }

    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        while self.waiting.num_rows() == 0 {
            match self.queries.try_next().await? {
                Some(batch) => self.waiting = batch,
                None => return Ok(None),
            }
        }
        run_blocking(&self.work.job.clone(), move |_| {
            Ok(Some((self.band()?, self)))
        })
        .await
    }

    /// Answers as many of the waiting queries as the size of a band and the memory pool allow.
    fn band(&mut self) -> Result<RecordBatch> {
        let Work {
            metric,
            schema,
            job,
            baseline,
            invalid,
            reservation,
        } = &self.work;
        let _timer = baseline.elapsed_compute().timer();
        let width = self.pairwise.valid().len();
        let mut rows = (BAND_CELLS / width.max(1)).clamp(1, self.waiting.num_rows());
        let cells = reservation.new_empty();
        while let Err(refusal) = cells.try_grow(rows * width * size_of::<f32>()) {
            rows = Some(rows / 4).filter(|_| rows > 1).ok_or(refusal)?.max(1);
        }
        let mut columns = self.waiting.slice(0, rows).columns().to_vec();
        self.waiting = self.waiting.slice(rows, self.waiting.num_rows() - rows);

        let last = columns.len() - 1;
        let queries = VectorColumn::try_new(&columns[last], *metric)?;
        let distances = self
            .pairwise
            .distances(job, queries.vectors())
            .map_err(failure(NAME))?;
        invalid.add(count_invalid(&distances.valid));
        columns[last] = to_lists(distances, self.pairwise.valid())?;
        Ok(RecordBatch::try_new(Arc::clone(schema), columns)?.record_output(baseline))
    }
}

/// An invalid query has a NULL list, and an invalid base row is NULL in every list.
fn to_lists(Distances { cells, valid }: Distances, valid_columns: &[bool]) -> Result<ArrayRef> {
    let nulls = |valid: &[bool]| valid.contains(&false).then(|| NullBuffer::from(valid));
    let cell_nulls = nulls(valid_columns).map(|row| {
        let mut all = BooleanBufferBuilder::new(cells.len());
        valid.iter().for_each(|_| all.append_buffer(row.inner()));
        NullBuffer::new(all.finish())
    });
    Ok(Arc::new(LargeListArray::try_new(
        Arc::new(Field::new_list_field(DataType::Float32, true)),
        OffsetBuffer::from_repeated_length(valid_columns.len(), valid.len()),
        Arc::new(Float32Array::new(cells.into(), cell_nulls)),
        nulls(&valid),
    )?))
}

fn count_invalid(valid: &[bool]) -> usize {
    valid.iter().filter(|valid| !**valid).count()
}
