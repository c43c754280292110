//! `cuda_status()`: the GPU that was found, or why none was, and the counters.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{DocSection, Documentation};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{Budget, Gpu, totals};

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
| `gpu`, `compute_capability`, `driver_cuda_version`, `gpu_memory` | only with a GPU: the card, its driver and its bytes |
| `nvrtc_version`, `nvrtc_path` | only with a GPU: the compiler |
| `launches`, `bytes_to_gpu`, `bytes_from_gpu` | totals for the process |
| `fallbacks` | steps in the process that were meant for the GPU and ran on the CPU |
| `memory_used`, `memory_peak`, `memory_limit` | bytes of device memory, for all sessions together |
| `pinned_memory` | bytes of host memory pinned for copies |
| `session_memory_used`, `session_memory_peak` | this session's share; setting `cuda.memory_limit` restarts the peak |";
    Documentation::builder(section, description, "cuda_status()")
        .with_sql_example("```sql\nSELECT value FROM cuda_status() WHERE name = 'gpu';\n```")
        .build()
}

#[derive(Debug)]
struct CudaStatus;

impl TableFunctionImpl for CudaStatus {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        if !args.exprs().is_empty() {
            return plan_err!("{NAME} takes no arguments");
        }
        let fields = ["name", "value"].map(|name| Field::new(name, DataType::Utf8, false));
        let schema = Arc::new(Schema::new(fields.to_vec()));
        let rows = Arc::new(StatusRows(Arc::clone(&schema)));
        Ok(Arc::new(StreamingTable::try_new(schema, vec![rows])?))
    }
}

/// Reads the status on each execution, so that a view or a prepared statement stays current.
#[derive(Debug)]
struct StatusRows(SchemaRef);

impl PartitionStream for StatusRows {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = Arc::clone(&self.0);
        let batch = async move {
            let job = Settings::of(context.session_config().options())?.job();
            let rows = run_blocking(&job, |job| Ok(rows(job.budget()))).await?;
            let names = StringArray::from_iter_values(rows.iter().map(|row| row.0));
            let values = StringArray::from_iter_values(rows.iter().map(|row| &row.1));
            Ok(RecordBatch::try_new(
                schema,
                vec![Arc::new(names), Arc::new(values)],
            )?)
        };
        let stream = futures::stream::once(batch);
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), stream))
    }
}

fn rows(session: &Budget) -> Vec<(&'static str, String)> {
    let version = |(major, minor)| format!("{major}.{minor}");
    let gpu = Gpu::get();
    let mut rows = vec![("available", gpu.is_ok().to_string())];
    match &gpu {
        Ok(gpu) => rows.extend([
            ("gpu", gpu.info().name.clone()),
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
    let gpu = gpu.ok();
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
    rows
}
