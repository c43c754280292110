//! Runs the kernels crate's work inside a DataFusion plan: its errors, threads and metrics.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, exec_datafusion_err, human_readable_size};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
#[cfg(feature = "distributed")]
use datafusion::physical_plan::metrics;
use datafusion::physical_plan::metrics::{
    CustomMetricValue, ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricValue,
};
use datafusion::prelude::SessionConfig;
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{Job, Stats};
use datafusion_cuda_kernels::graph::Share;
use parking_lot::Mutex;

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

/// The value of an argument that reads no column or subquery. FFI hides the types of
/// expressions, so a literal is evaluated, and a column is known by its need for a schema.
pub(crate) fn constant(argument: &Arc<dyn PhysicalExpr>) -> Result<Option<ScalarValue>> {
    let no_columns = Arc::new(Schema::empty());
    let varies = |part: &Arc<dyn PhysicalExpr>| {
        let is_column = part.children().is_empty() && part.data_type(&no_columns).is_err();
        Ok(is_column || part.is::<ScalarSubqueryExpr>())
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

/// Shows what `job` does in `EXPLAIN ANALYZE`. Call it once for each job, at any time: the metrics
/// read the job's counters when they are shown, and add up over the jobs of a plan node.
pub(crate) fn publish_stats(job: &Job, metrics: &ExecutionPlanMetricsSet) {
    let readings: [(&str, Count, Show); _] = [
        ("device", |stats| stats.launches, show_device),
        ("gpu_launches", |stats| stats.launches, show_count),
        (
            "bytes_to_gpu",
            |stats| stats.bytes_to_device,
            human_readable_size,
        ),
        (
            "bytes_from_gpu",
            |stats| stats.bytes_from_device,
            human_readable_size,
        ),
        ("cpu_fallbacks", |stats| stats.fallbacks, show_count),
    ];
    for (name, count, show) in readings {
        let jobs = Mutex::new(vec![job.clone()]);
        MetricBuilder::new(metrics)
            .with_type(MetricType::Summary)
            .build(MetricValue::Custom {
                name: name.into(),
                value: Arc::new(JobMetric { jobs, count, show }),
            });
    }
}

/// The metrics, with those of [`publish_stats`] as plain counters, which can cross the network.
#[cfg(feature = "distributed")]
pub(crate) fn as_counters(metrics: &metrics::MetricsSet) -> metrics::MetricsSet {
    let mut plain = metrics::MetricsSet::new();
    for metric in metrics.iter() {
        match metric.value() {
            MetricValue::Custom { name, .. } if name == "device" => {}
            MetricValue::Custom { name, value } if value.as_any().is::<JobMetric>() => {
                let (name, count) = (name.clone(), metrics::Count::new());
                count.add(value.as_usize());
                plain.push(Arc::new(metrics::Metric::new(
                    MetricValue::Count { name, count },
                    None,
                )));
            }
            _ => plain.push(Arc::clone(metric)),
        }
    }
    plain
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

type Count = fn(Stats) -> u64;
type Show = fn(usize) -> String;

fn show_device(launches: usize) -> String {
    if launches > 0 { "gpu" } else { "cpu" }.to_owned()
}

fn show_count(count: usize) -> String {
    count.to_string()
}

/// One counter, summed over jobs.
#[derive(Debug)]
struct JobMetric {
    jobs: Mutex<Vec<Job>>,
    count: Count,
    show: Show,
}

impl fmt::Display for JobMetric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&(self.show)(self.as_usize()))
    }
}

impl CustomMetricValue for JobMetric {
    fn new_empty(&self) -> Arc<dyn CustomMetricValue> {
        Arc::new(Self {
            jobs: Mutex::default(),
            ..*self
        })
    }

    fn aggregate(&self, other: Arc<dyn CustomMetricValue>) {
        if let Some(other) = other.as_any().downcast_ref::<Self>() {
            let jobs = other.jobs.lock().clone();
            self.jobs.lock().extend(jobs);
        }
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_usize(&self) -> usize {
        let jobs = self.jobs.lock();
        jobs.iter()
            .map(|job| (self.count)(job.stats()) as usize)
            .sum()
    }

    fn is_eq(&self, other: &Arc<dyn CustomMetricValue>) -> bool {
        other.as_any().is::<Self>() && other.as_usize() == self.as_usize()
    }
}
