//! One execution of the operator: what its partitions share, and where they meet.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::metrics::{Count, MetricBuilder, MetricType};
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::digest::{Collector, States};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};

use super::PercentileExec;
use super::keys::Numbering;
use super::shared_digest::{SharedDigest, shareable};
use crate::execution::{kernel_error, run_blocking};
use crate::metrics::publish_stats;

const SMALL_ROWS: usize = 50_000;

pub(super) struct Run {
    pub partial: Arc<AggregateExec>,
    pub digests: Arc<[SharedDigest]>,
    pub partitions: usize,
    pub job: Job,
    pub numbering: Arc<Numbering>,
    pub rows_skipped: Count,
    /// Whether no other process has rows of these groups.
    sees_all_rows: bool,
    expected_rows: usize,
    starts_on_gpu: OnceCell<bool>,
    /// The partitions that have taken hold of this.
    pub joined: AtomicUsize,
    /// The collectors of the partitions that have read all their input.
    arrived: Mutex<Vec<Option<Vec<Collector>>>>,
    outcome: watch::Sender<Option<Outcome>>,
    groups_on_gpu: Count,
    groups_on_cpu: Count,
}

#[derive(Clone)]
enum Outcome {
    Finished(Arc<[States]>),
    OutOfMemory,
    Failed(Arc<DataFusionError>),
}

/// What a partition gets back from the meeting.
pub(super) enum Verdict {
    /// The results of each digest, or on a worker its states, over all partitions. One partition
    /// is told that it came last.
    Finished {
        results: Arc<[States]>,
        is_last: bool,
    },
    /// Nothing: it had no need to wait.
    Excused,
    /// Its own collectors: another partition ran out of memory, and has given out its rows.
    Alone(Vec<Collector>),
}

impl Run {
    pub fn new(exec: &PercentileExec, tasks: usize) -> Result<Self> {
        let (partial, input) = (&exec.partial, exec.partial.input());
        let partitions = exec.properties().partitioning.partition_count();
        let statistics = StatisticsContext::new().compute(input.as_ref(), &StatisticsArgs::new());
        let expected_rows = statistics
            .ok()
            .and_then(|found| found.num_rows.get_value().copied())
            .map_or(0, |rows| rows.div_ceil(tasks));
        let has_others = partial
            .aggr_expr()
            .iter()
            .any(|aggregate| shareable(aggregate).is_none());
        let keys = partial.group_expr().group_schema(&input.schema())?;
        let job = exec.digests[0].settings.job();
        publish_stats(&job, &exec.metrics);
        let count = |name| {
            MetricBuilder::new(&exec.metrics)
                .with_type(MetricType::Summary)
                .global_counter(name)
        };
        Ok(Self {
            partial: Arc::clone(partial),
            digests: Arc::clone(&exec.digests),
            partitions,
            job,
            numbering: Arc::new(Numbering::new(keys, partitions, expected_rows, has_others)?),
            rows_skipped: count("rows_skipped"),
            sees_all_rows: tasks == 1,
            expected_rows,
            starts_on_gpu: OnceCell::new(),
            joined: AtomicUsize::new(0),
            arrived: Mutex::new((0..partitions).map(|_| None).collect()),
            outcome: watch::Sender::new(None),
            groups_on_gpu: count("groups_on_gpu"),
            groups_on_cpu: count("groups_on_cpu"),
        })
    }

    pub fn is_grouped(&self) -> bool {
        !self.partial.group_expr().expr().is_empty()
    }

    /// Whether one thread finishes all the rows sooner than each partition can cut its own.
    pub fn is_small(&self) -> bool {
        (1..=SMALL_ROWS).contains(&self.expected_rows)
    }

    pub fn groups(&self) -> usize {
        if self.is_grouped() {
            self.numbering.len()
        } else {
            1
        }
    }

    /// One partition's collectors. The first to ask starts the GPU, if the work belongs there.
    pub async fn collectors(&self) -> Result<Vec<Collector>> {
        let (digests, rows) = (Arc::clone(&self.digests), self.expected_rows);
        let start = move |job: &Job| {
            let start =
                |digest: &SharedDigest| Collector::start_on_gpu(job, &digest.call.spec, rows);
            digests
                .iter()
                .try_fold(true, |all, digest| Ok(all && start(digest)?))
                .map_err(kernel_error)
        };
        let would_block = |digest: &SharedDigest| {
            Collector::start_would_block(&self.job, &digest.call.spec, rows)
        };
        let start = || async {
            match self.digests.iter().any(would_block) {
                true => run_blocking(&self.job, start).await,
                false => start(&self.job),
            }
        };
        let on_gpu = *self.starts_on_gpu.get_or_try_init(start).await?;
        let peers = self.partitions * self.digests.len();
        let collector = |digest: &SharedDigest| {
            let mut collector = Collector::new(
                digest.call.spec.clone(),
                self.job.clone(),
                self.is_grouped(),
                peers,
            );
            if on_gpu {
                collector.use_gpu().map_err(kernel_error)?;
            }
            Ok(collector)
        };
        self.digests.iter().map(collector).collect()
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(*self.outcome.borrow(), Some(Outcome::OutOfMemory))
    }

    /// Tells every partition to give out what it holds.
    pub fn run_out_of_memory(&self) {
        self.decide(Outcome::OutOfMemory);
    }

    /// Wakes the partitions that wait for one which will not come.
    pub fn fail(&self, error: DataFusionError) -> DataFusionError {
        let error = Arc::new(error);
        self.decide(Outcome::Failed(Arc::clone(&error)));
        DataFusionError::Shared(error)
    }

    /// Waits for the other partitions, unless this one `may_leave`. The last to come finishes the digests for all.
    pub async fn meet(
        &self,
        partition: usize,
        collectors: Vec<Collector>,
        may_leave: bool,
    ) -> Result<Verdict> {
        let everyone = {
            let mut arrived = self.arrived.lock();
            arrived[partition] = Some(collectors);
            let is_last = arrived.iter().all(Option::is_some);
            is_last.then(|| arrived.iter_mut().filter_map(Option::take).collect())
        };
        let is_last = everyone.is_some();
        if let Some(everyone) = everyone {
            self.decide(Outcome::Finished(self.finish(everyone).await?));
        } else if may_leave && self.joined.load(Relaxed) == self.partitions {
            // Those that are still reading keep the collectors alive.
            return Ok(Verdict::Excused);
        }
        let mut outcome = self.outcome.subscribe();
        let outcome = outcome
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone());
        match outcome {
            Some(Outcome::Finished(results)) => Ok(Verdict::Finished { results, is_last }),
            Some(Outcome::Failed(error)) => Err(DataFusionError::Shared(error)),
            _ => Ok(Verdict::Alone(
                self.arrived.lock()[partition].take().unwrap_or_default(),
            )),
        }
    }

    async fn finish(&self, everyone: Vec<Vec<Collector>>) -> Result<Arc<[States]>> {
        let is_quick = Collector::finish_quickly(everyone.iter().flatten());
        let (groups, on_gpu, on_cpu) = (
            self.groups(),
            self.groups_on_gpu.clone(),
            self.groups_on_cpu.clone(),
        );
        let sees_all_rows = self.sees_all_rows;
        let finish = move |_: &Job| {
            let mut everyone: Vec<_> = everyone.into_iter().map(Vec::into_iter).collect();
            let mut results = Vec::new();
            while let Some(first) = everyone[0].next() {
                let others = everyone[1..]
                    .iter_mut()
                    .filter_map(Iterator::next)
                    .collect();
                if !sees_all_rows {
                    results.push(first.merge(others, groups).map_err(kernel_error)?);
                    continue;
                }
                let finished = first.finish(others, groups).map_err(kernel_error)?;
                on_gpu.add(finished.groups_on_gpu);
                on_cpu.add(finished.groups_on_cpu);
                results.push(finished.states);
            }
            Ok(results.into())
        };
        if is_quick {
            finish(&self.job)
        } else {
            run_blocking(&self.job, finish).await
        }
    }

    /// The first outcome stands.
    fn decide(&self, outcome: Outcome) {
        self.outcome
            .send_if_modified(|current| current.is_none() && current.replace(outcome).is_none());
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // Stops rounds that are still being cut for a query that was dropped.
        self.job.cancel();
    }
}
