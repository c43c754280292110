//! Runs the kernels crate's work inside a DataFusion plan: its errors, constants and threads.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, exec_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::prelude::SessionConfig;
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::graph::Share;

pub(crate) fn kernel_error(error: Error) -> DataFusionError {
    match error {
        Error::OutOfMemory { .. } => DataFusionError::ResourcesExhausted(error.to_string()),
        _ => DataFusionError::Execution(error.to_string()),
    }
}

/// Converts an error, and names `function` if the fault is in its input.
pub(crate) fn failure(function: &str) -> impl Fn(Error) -> DataFusionError {
    move |error| match error {
        Error::Invalid(cause) => exec_datafusion_err!("{function}: {cause}"),
        other => kernel_error(other),
    }
}

/// The value of an argument that reads no column or subquery, and is not random. FFI hides the types of
/// expressions, so a literal is evaluated, and a column is known by its need for a schema.
pub(crate) fn constant(argument: &Arc<dyn PhysicalExpr>) -> Result<Option<ScalarValue>> {
    let no_columns = Arc::new(Schema::empty());
    let varies = |part: &Arc<dyn PhysicalExpr>| {
        let is_column = part.children().is_empty() && part.data_type(&no_columns).is_err();
        Ok(is_column || part.is::<ScalarSubqueryExpr>() || part.is_volatile_node())
    };
    if argument.exists(varies)? {
        return Ok(None);
    }
    let options = RecordBatchOptions::new().with_row_count(Some(1));
    let row = RecordBatch::try_new_with_options(no_columns, vec![], &options)?;
    Ok(Some(match argument.evaluate(&row)? {
        ColumnarValue::Scalar(value) => value,
        ColumnarValue::Array(values) => ScalarValue::try_from_array(&values, 0)?,
    }))
}

/// Runs `work` on a thread that may block. If the future is dropped first, as when a query is
/// cancelled, `job` is cancelled too, so that the work stops at its next launch or check.
pub(crate) async fn run_blocking<T: Send + 'static>(
    job: &Job,
    work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut guard = CancelOnDrop(Some(job));
    let job = job.clone();
    let outcome = blocking(move || work(&job)).await;
    guard.0 = None;
    outcome
}

/// Runs `work` to its end on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = SpawnedTask::spawn_blocking(work).join_unwind().await;
    outcome.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}

struct CancelOnDrop<'a>(Option<&'a Job>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(job) = self.0 {
            job.cancel();
        }
    }
}

/// Whether the session may leave its work to other processes.
#[cfg(feature = "distributed")]
pub(crate) fn has_workers(config: &SessionConfig) -> bool {
    datafusion_distributed::get_distributed_worker_resolver(config).is_ok()
}

#[cfg(not(feature = "distributed"))]
pub(crate) fn has_workers(_: &SessionConfig) -> bool {
    false
}

/// Which of its stage's tasks an operator is in. Outside a cluster there is one.
#[cfg(feature = "distributed")]
pub(crate) fn task_of(context: &Arc<TaskContext>) -> Share {
    let task = datafusion_distributed::DistributedTaskContext::from_ctx(context);
    Share {
        index: task.task_index,
        count: task.task_count,
    }
}

#[cfg(not(feature = "distributed"))]
pub(crate) fn task_of(_: &Arc<TaskContext>) -> Share {
    Share::WHOLE
}
