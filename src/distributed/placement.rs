//! How many tasks a stage has, what each reads, and which worker runs it.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse as TaskCount, DistributedConfig,
    DistributedLeafExec, RouteTasksEvent, RouteTasksEventResponse, ScaleUpLeafNodeEvent,
    ScaleUpLeafNodeEventResponse, get_distributed_worker_resolver,
};

use super::shape::{gathers, is_broadcast};
use super::{Plan, join};
use crate::config::{Distribute, Settings};
use crate::graph::exec::GraphExec;
use crate::index::scan::IndexScanExec;
use crate::index::storage::manifest::Manifest;

/// The workers, and the settings that say what is worth spreading.
pub(super) struct Cluster {
    pub workers: usize,
    pub partitions: usize,
    is_eager: bool,
    partition_bytes: usize,
}

impl Cluster {
    pub fn of(config: &SessionConfig) -> Result<Self> {
        Ok(Self {
            workers: get_distributed_worker_resolver(config)?.get_urls()?.len(),
            partitions: config.target_partitions(),
            is_eager: Settings::of(config.options())?.distribute == Distribute::Always,
            partition_bytes: DistributedConfig::from_session_config(config)?
                .file_scan_config_bytes_per_partition,
        })
    }

    /// The size of the inputs that tasks could share. It stops where the rows are gathered.
    pub fn divisible_bytes(&self, plan: &Plan) -> usize {
        match gathers(plan) {
            true => 0,
            false => self.bytes_of(plan, Self::divisible_bytes),
        }
    }

    /// The size of all the inputs that are worth spreading.
    pub fn bytes(&self, plan: &Plan) -> usize {
        self.bytes_of(plan, Self::bytes)
    }

    fn bytes_of(&self, plan: &Plan, of_input: fn(&Self, &Plan) -> usize) -> usize {
        if let Some(files) = source::<FileScanConfig>(plan) {
            let files = files.file_groups.iter().flat_map(|group| group.files());
            files.map(|file| file.effective_size() as usize).sum()
        } else if let Some(manifest) = stored_index(plan) {
            manifest.files().map(|file| file.bytes as usize).sum()
        } else if self.is_eager && divisible_memory(plan).is_some() {
            memory_bytes(plan)
        } else {
            plan.children()
                .into_iter()
                .map(|input| of_input(self, input))
                .sum()
        }
    }

    /// A search does far more for each byte than a scan, so it takes a task where a scan takes a partition.
    pub fn search_tasks(&self, bytes: usize) -> usize {
        let tasks = if self.is_eager {
            bytes
        } else {
            bytes.div_ceil(self.partition_bytes.max(1))
        };
        tasks.clamp(1, self.workers)
    }

    pub fn graph_tasks(&self, input: &Plan) -> usize {
        self.search_tasks(if self.is_eager {
            usize::MAX
        } else {
            self.bytes(input)
        })
    }
}

/// `None` leaves the count to the operator's inputs, or for a leaf to the library.
pub(super) fn task_count(event: DesiredTaskCountEvent<'_>) -> Option<Result<TaskCount>> {
    let count = |cluster: Cluster| {
        let (plan, children) = (event.plan, event.plan.children());
        // A limit on one partition is a limit on the whole, except that a sort's is applied again above it.
        let is_limit = plan.fetch().is_some()
            && plan.output_partitioning().partition_count() == 1
            && !plan.is::<SortExec>()
            && !is_broadcast(plan);
        if gathers(plan) || is_limit {
            Some(TaskCount::maximum(1))
        } else if plan.is::<GraphExec>() {
            Some(match is_broadcast(children[0]) {
                true => TaskCount::desired(cluster.graph_tasks(children[0])),
                false => TaskCount::maximum(1),
            })
        } else if stored_index(plan).is_some()
            || cluster.is_eager && children.is_empty() && cluster.bytes(plan) > 0
        {
            Some(TaskCount::desired(cluster.workers))
        } else {
            join::task_count(plan, &cluster)
        }
    };
    Cluster::of(event.session_config).map(count).transpose()
}

/// Task i always runs on worker i, so that a worker meets the same segments of an index again.
pub(super) fn route(event: RouteTasksEvent<'_>) -> Option<Result<RouteTasksEventResponse>> {
    let workers = get_distributed_worker_resolver(event.task_ctx.session_config()).ok()?;
    let urls = workers.get_urls().ok()?;
    (urls.len() == event.task_count).then(|| Ok(RouteTasksEventResponse::new(urls)))
}

pub(super) fn source<T: DataSource>(plan: &Plan) -> Option<&T> {
    plan.downcast_ref::<DataSourceExec>()?
        .data_source()
        .downcast_ref()
}

fn stored_index(plan: &Plan) -> Option<&Manifest> {
    let scan = plan
        .downcast_ref::<IndexScanExec>()
        .filter(|scan| scan.is_portable())?;
    scan.snapshot.manifest.as_ref()
}

fn divisible_memory(plan: &Plan) -> Option<&MemorySourceConfig> {
    source(plan).filter(|_| plan.output_ordering().is_none() && plan.fetch().is_none())
}

/// The bytes that sending a table from memory would take, or 0 for any other operator.
pub(super) fn memory_bytes(plan: &Plan) -> usize {
    let batches = source::<MemorySourceConfig>(plan)
        .into_iter()
        .flat_map(|table| table.partitions())
        .flatten();
    let columns = batches.flat_map(RecordBatch::columns);
    columns
        .map(|column| column.to_data().get_slice_memory_size().unwrap_or(0))
        .sum()
}

/// Gives each task a run of a table's rows, without the columns that the query does not read.
pub(super) fn split_memory(
    event: ScaleUpLeafNodeEvent<'_>,
) -> Option<Result<ScaleUpLeafNodeEventResponse>> {
    let (plan, tasks) = (event.plan, event.task_count);
    let table = divisible_memory(plan)?;
    let split = || {
        let partitions = table.partitions().len().max(1);
        let runs = runs(table, tasks * partitions)?;
        let scan = |runs| Ok(MemorySourceConfig::try_new_exec(runs, plan.schema(), None)? as Plan);
        let scans = runs
            .chunks(partitions)
            .map(scan)
            .collect::<Result<Vec<_>>>()?;
        let leaf = DistributedLeafExec::try_new(Arc::clone(plan), scans)?;
        Ok(ScaleUpLeafNodeEventResponse::new(Arc::new(leaf)))
    };
    Some(split())
}

/// The rows in `count` runs of about one length.
fn runs(table: &MemorySourceConfig, count: usize) -> Result<Vec<Vec<RecordBatch>>> {
    let batches = || table.partitions().iter().flatten();
    let rows: usize = batches().map(RecordBatch::num_rows).sum();
    let (mut runs, mut done) = (vec![Vec::new(); count], 0);
    for batch in batches() {
        let mut rest = match table.projection() {
            Some(columns) => batch.project(columns)?,
            None => batch.clone(),
        };
        while rest.num_rows() > 0 {
            let run = done * count / rows;
            let len = (((run + 1) * rows).div_ceil(count) - done).min(rest.num_rows());
            runs[run].push(rest.slice(0, len));
            rest = rest.slice(len, rest.num_rows() - len);
            done += len;
        }
    }
    Ok(runs)
}
