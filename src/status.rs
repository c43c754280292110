//! `cuda_status()`: the GPU that was found, or why none was, and the counters.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{
    Session, TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider,
};
use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{DocSection, Documentation, Expr, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{Gpu, Job, totals};

use crate::config::Settings;
use crate::execution::run_blocking;

pub(crate) const NAME: &str = "cuda_status";

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    let function = TableFunction::new(NAME.to_owned(), Arc::new(CudaStatus));
    let functions = builder.table_functions().get_or_insert_default();
    functions.insert(NAME.to_owned(), Arc::new(function));
}

pub(crate) fn documentation() -> Documentation {
    let section = DocSection {
        label: "Status",
        ..DocSection::default()
    };
    let description = "\
Says which GPU and compiler were found, or why none was and how to mend it. It starts the GPU if \
nothing has yet. The result has the text columns `name` and `value`, and these rows:

| Name | Value |
|---|---|
| `available` | `true` if there is a usable GPU |
| `reason`, `remedy` | only without a GPU: why, and what to do |
| `gpu`, `gpu_ordinal`, `compute_capability`, `driver_cuda_version`, `gpu_memory` | only with a GPU: the card, its driver and its bytes |
| `nvrtc_version`, `nvrtc_path` | only with a GPU: the compiler |
| `launches`, `bytes_to_gpu`, `bytes_from_gpu` | totals for the process |
| `fallbacks` | steps in the process that were meant for the GPU and ran on the CPU |
| `memory_used`, `memory_peak`, `memory_limit` | bytes of device memory, for all sessions together |
| `pinned_memory` | bytes of host memory pinned for copies |
| `session_memory_used`, `session_memory_peak` | this session's share; setting `cuda.memory_limit` restarts the peak |
| `worker_tasks` | the tasks that the process has received as a [worker](distributed.md) |";
    Documentation::builder(section, description, "cuda_status()")
        .with_sql_example("```sql\nSELECT value FROM cuda_status() WHERE name = 'gpu';\n```")
        .build()
}

#[derive(Debug)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
struct CudaStatus;

impl TableFunctionImpl for CudaStatus {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        if !args.exprs().is_empty() {
            return plan_err!("{NAME} takes no arguments");
        }
        Ok(Arc::new(Self))
    }
}

#[async_trait]
impl TableProvider for CudaStatus {
    fn schema(&self) -> SchemaRef {
        schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.cloned().unwrap_or_else(|| vec![0, 1]);
        Ok(Arc::new(StatusExec::try_new(columns)?))
    }
}

fn schema() -> SchemaRef {
    let fields = ["name", "value"].map(|name| Field::new(name, DataType::Utf8, false));
    Arc::new(Schema::new(fields.to_vec()))
}

/// Reads the status on each execution, so that a view or a prepared statement stays current.
#[derive(Debug)]
pub(crate) struct StatusExec {
    columns: Vec<usize>,
    properties: Arc<PlanProperties>,
}

impl StatusExec {
    pub fn try_new(columns: Vec<usize>) -> Result<Self> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema().project(&columns)?)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Ok(Self {
            columns,
            properties: Arc::new(properties),
        })
    }
}

#[cfg(feature = "proto")]
pub(crate) fn codecs(registry: &mut crate::codec::Registry) {
    registry.table::<CudaStatus>();
    registry.plan::<StatusExec>();
}

#[cfg(feature = "proto")]
impl crate::codec::Portable for StatusExec {
    type Spec = Vec<usize>;

    fn spec(&self) -> Result<impl serde::Serialize> {
        Ok(&self.columns)
    }

    fn from_spec(columns: Vec<usize>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Self> {
        Self::try_new(columns)
    }
}

impl DisplayAs for StatusExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for StatusExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let columns = self.columns.clone();
        let batch = async move {
            let job = Settings::of(context.session_config().options())?.job();
            let rows = run_blocking(&job, |job| Ok(rows(job))).await?;
            let names = StringArray::from_iter_values(rows.iter().map(|row| row.0));
            let values = StringArray::from_iter_values(rows.iter().map(|row| &row.1));
            let batch = RecordBatch::try_new(schema(), vec![Arc::new(names), Arc::new(values)])?;
            Ok(batch.project(&columns)?)
        };
        let stream = futures::stream::once(batch);
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            stream,
        )))
    }
}

fn rows(job: &Job) -> Vec<(&'static str, String)> {
    let version = |(major, minor)| format!("{major}.{minor}");
    let gpu = job.working_stream().map(|stream| stream.gpu());
    let mut rows = vec![("available", gpu.is_ok().to_string())];
    match &gpu {
        Ok(gpu) => rows.extend([
            ("gpu", gpu.info().name.clone()),
            ("gpu_ordinal", gpu.info().ordinal.to_string()),
            ("compute_capability", version(gpu.info().compute_capability)),
            ("driver_cuda_version", version(gpu.info().driver_version)),
            ("gpu_memory", gpu.info().total_memory.to_string()),
            ("nvrtc_version", version(gpu.nvrtc().version())),
            ("nvrtc_path", gpu.nvrtc().path().display().to_string()),
        ]),
        Err(Error::Unavailable { reason, remedy }) => {
            rows.extend([("reason", reason.clone()), ("remedy", remedy.clone())]);
        }
        Err(error) => rows.push(("reason", error.to_string())),
    }

    let totals = totals();
    let (gpu, session) = (Gpu::started(), job.budget());
    let shared = gpu.map(Gpu::budget).cloned().unwrap_or_default();
    rows.extend([
        ("launches", totals.launches.to_string()),
        ("bytes_to_gpu", totals.bytes_to_device.to_string()),
        ("bytes_from_gpu", totals.bytes_from_device.to_string()),
        ("fallbacks", totals.fallbacks.to_string()),
        ("memory_used", shared.used().to_string()),
        ("memory_peak", shared.peak().to_string()),
        ("memory_limit", shared.limit().unwrap_or(0).to_string()),
        (
            "pinned_memory",
            gpu.map_or(0, Gpu::pinned_bytes).to_string(),
        ),
        ("session_memory_used", session.used().to_string()),
        ("session_memory_peak", session.peak().to_string()),
    ]);
    #[cfg(feature = "distributed")]
    rows.push((
        "worker_tasks",
        crate::distributed::tasks_received().to_string(),
    ));
    rows
}
