//! What `EXPLAIN ANALYZE` shows of a job.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::common::human_readable_size;
#[cfg(feature = "distributed")]
use datafusion::physical_plan::metrics;
use datafusion::physical_plan::metrics::{
    CustomMetricValue, ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricValue,
    RatioMetrics,
};
use datafusion_cuda_kernels::device::{Job, Stats};
use parking_lot::Mutex;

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

/// Shows a share from 0 to 1. A ratio is of two integers, so it is in parts of a million.
pub(crate) fn set_share(ratio: &RatioMetrics, share: f64) {
    ratio.set_part((1e6 * share).round() as usize);
    ratio.set_total(1_000_000);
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
