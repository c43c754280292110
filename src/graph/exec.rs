//! The operator of both functions: it holds its input, and streams the result.

use std::fmt;
use std::sync::Arc;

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
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties, execute_stream_partitioned,
};
use datafusion_cuda_kernels::graph::{Graph, Report};

use super::functions::Function;
use super::nodes::Nodes;
use super::output::Output;
use crate::config::Settings;
use crate::execution::{run_blocking, task_of};
use crate::metrics::{publish_stats, set_share};
use crate::neighbors::options::{describe, show};
use crate::table::Table;

#[derive(Debug)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Spec {
    pub function: Function,
    pub graph: Graph,
    /// How many columns of the input come before its id and its vector.
    pub keys: usize,
    #[cfg_attr(feature = "proto", serde(with = "crate::codec::schema"))]
    pub schema: SchemaRef,
    pub settings: Settings,
}

/// One partition, since the search already uses every core, or the GPU.
#[derive(Debug)]
pub(crate) struct GraphExec {
    input: Arc<dyn ExecutionPlan>,
    spec: Arc<Spec>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl GraphExec {
    pub(super) fn new(input: Arc<dyn ExecutionPlan>, spec: Arc<Spec>) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&spec.schema)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            input.boundedness(),
        );
        Self {
            input,
            spec,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// Whether tasks that each have all the rows can each give a share of the result.
    #[cfg(feature = "distributed")]
    pub fn divides(&self) -> bool {
        self.spec.function == Function::KnnGraph && self.spec.graph.divides()
    }
}

#[cfg(feature = "proto")]
impl crate::codec::Portable for GraphExec {
    type Spec = Spec;

    fn spec(&self) -> Result<impl serde::Serialize> {
        Ok(&*self.spec)
    }

    fn from_spec(spec: Spec, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Self> {
        let [input] = take_function_args(Self::static_name(), inputs)?;
        Ok(Self::new(input, Arc::new(spec)))
    }
}

impl DisplayAs for GraphExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Spec { graph, keys, .. } = &*self.spec;
        let mut items = vec![format!("algorithm={}", graph.algorithm.name())];
        items.extend(describe(&graph.search, *keys));
        items.extend((graph.recall < 1.0).then(|| format!("recall={}", graph.recall)));
        items.extend(graph.include_self.then(|| "include_self=true".into()));
        show(self.name(), &items, format, f)
    }
}

impl ExecutionPlan for GraphExec {
    fn name(&self) -> &str {
        match self.spec.function {
            Function::KnnGraph => "KnnGraphExec",
            Function::NearDuplicates => "NearDuplicatesExec",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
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
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(Self::new(input, Arc::clone(&self.spec))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let input = execute_stream_partitioned(Arc::clone(&self.input), Arc::clone(&context))?;
        let wave = 16 * rayon::current_num_threads();
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema(), wave);
        let output = Output {
            spec: Arc::clone(&self.spec),
            job: self.spec.settings.job(),
            batch_size: context.session_config().batch_size(),
            wave,
            share: task_of(&context),
            sender: stream.tx(),
            baseline: BaselineMetrics::new(&self.metrics, partition),
            reservation: MemoryConsumer::new(self.name()).register(context.memory_pool()),
        };
        publish_stats(&output.job, &self.metrics);
        let metrics = self.metrics.clone();
        stream.spawn(async move {
            let table =
                Table::collect(input, output.spec.graph.search.metric, &output.reservation).await?;
            run_blocking(&output.job.clone(), move |_| run(&output, table, &metrics)).await
        });
        Ok(stream.build())
    }
}

fn run(output: &Output, table: Table, metrics: &ExecutionPlanMetricsSet) -> Result<()> {
    let _timer = output.baseline.elapsed_compute().timer();
    let (mut report, mut searched) = (Report::default(), 0);
    if table.len() > 0 {
        let nodes = Nodes::new(&output.spec, table)?;
        output.reservation.try_grow(nodes.size())?;
        let sections = nodes.sections();
        let parts = sections.iter().flat_map(|section| &section.parts);
        searched = parts.map(|part| output.share.of(part).len()).sum();
        match output.spec.function {
            Function::KnnGraph => output.edges(&nodes, &sections, &mut report)?,
            Function::NearDuplicates => output.clusters(&nodes, &sections, &mut report)?,
        }
    }

    let summary = || MetricBuilder::new(metrics).with_type(MetricType::Summary);
    summary()
        .counter("invalid_vectors", 0)
        .add(searched - report.valid_rows());
    for (name, rows) in report.ways().into_iter().filter(|way| way.1 > 0) {
        summary().counter(name, 0).add(rows);
    }
    let share = |name: &'static str, share| set_share(&summary().ratio_metrics(name, 0), share);
    share("estimated_recall", report.estimated_recall());
    if report.by_descent > 0 {
        share("seed_recall", report.seeded / report.by_descent as f64);
        summary().counter("descent_rounds", 0).add(report.rounds);
        (summary().counter("rows_in_fp16", 0)).add(report.in_half_precision);
    }
    Ok(())
}
