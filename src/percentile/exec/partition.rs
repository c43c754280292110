//! One partition of the operator: reading its input, then giving out its groups.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateMode;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, RecordOutput, Time,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{EmptyRecordBatchStream, ExecutionPlan};
use datafusion_cuda_kernels::digest::{Collector, States};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::keys::{Groups, Keys};
use super::others::Other;
use super::rebuild;
use super::run::{Run, Verdict};
use crate::execution::{kernel_error, run_blocking};
use crate::percentile::input::select;

pub(super) fn execute(
    run: Arc<Run>,
    index: usize,
    context: Arc<TaskContext>,
    metrics: &ExecutionPlanMetricsSet,
) -> Result<SendableRecordBatchStream> {
    let (schema, baseline) = (run.partial.schema(), BaselineMetrics::new(metrics, index));
    let presence = Presence(Some(Arc::clone(&run)));
    let input = run.partial.input().execute(index, Arc::clone(&context))?;
    let consumer = MemoryConsumer::new(format!("PercentileExec[{index}]")).with_can_spill(true);
    let partition = Partition {
        keys: run
            .is_grouped()
            .then(|| Keys::new(Arc::clone(&run.numbering)))
            .transpose()?,
        others: Other::all_of(&run.partial)?,
        collectors: Vec::new(),
        reservation: consumer.register(context.memory_pool()),
        compute: baseline.elapsed_compute().clone(),
        run,
        index,
    };
    let output =
        stream::once(async move { presence.report(partition.drive(input, context).await) });
    let output = output
        .try_flatten()
        .map_ok(move |batch| batch.record_output(&baseline));
    Ok(Box::pin(RecordBatchStreamAdapter::new(schema, output)))
}

/// Makes sure that the other partitions hear of it if this one fails or is dropped.
struct Presence(Option<Arc<Run>>);

impl Presence {
    fn report<T>(mut self, result: Result<T>) -> Result<T> {
        match (self.0.take(), result) {
            (Some(run), Err(error)) => Err(run.fail(error)),
            (_, result) => result,
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if let Some(run) = &self.0 {
            run.fail(exec_datafusion_err!(
                "a partition of PercentileExec stopped early"
            ));
        }
    }
}

struct Partition {
    run: Arc<Run>,
    index: usize,
    keys: Option<Keys>,
    others: Vec<Other>,
    /// One for each of the run's digests.
    collectors: Vec<Collector>,
    reservation: MemoryReservation,
    compute: Time,
}

impl Partition {
    async fn drive(
        mut self,
        mut input: SendableRecordBatchStream,
        context: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (run, batch_size) = (Arc::clone(&self.run), context.session_config().batch_size());
        self.collectors = run.collectors().await?;
        while let Some(batch) = input.try_next().await? {
            if self
                .collectors
                .iter()
                .any(|collector| collector.would_wait(batch.num_rows()))
            {
                self.collectors = self
                    .map_collectors(|mut collector| collector.wait().map(|()| collector))
                    .await?;
            }
            self.update(&batch)?;
            if self.reservation.try_resize(self.size()).is_err() {
                run.run_out_of_memory();
            }
            if run.is_out_of_memory() {
                let held = self.give_up(batch_size).await?;
                return Ok(held
                    .chain(leave_to_datafusion(&run, input, context)?)
                    .boxed());
            }
        }
        drop(input);
        if !run.is_small() {
            let _timer = self.compute.timer();
            self.collectors
                .iter_mut()
                .try_for_each(Collector::seal)
                .map_err(kernel_error)?;
        }
        // Waking every partition again is a tenth of a small query. One that has no groups to give
        // out need stay only in case the pool runs out, and it must take its rows back.
        let may_leave = !run.is_grouped()
            && self.others.is_empty()
            && matches!(context.memory_pool().memory_limit(), MemoryLimit::Infinite);
        match run
            .meet(self.index, std::mem::take(&mut self.collectors), may_leave)
            .await?
        {
            Verdict::Finished { results, is_last } => {
                self.output(&results, true, is_last, batch_size)
            }
            Verdict::Excused => Ok(stream::empty().boxed()),
            Verdict::Alone(collectors) => {
                self.collectors = collectors;
                self.give_up(batch_size).await
            }
        }
    }

    fn update(&mut self, batch: &RecordBatch) -> Result<()> {
        let (_timer, run) = (self.compute.timer(), &self.run);
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let (ids, own_ids, own_groups) = match &mut self.keys {
            Some(keys) => {
                let exprs = run.partial.group_expr().expr().iter();
                let columns =
                    exprs.map(|(key, _)| key.evaluate(batch)?.into_array(batch.num_rows()));
                keys.assign(&columns.collect::<Result<Vec<_>>>()?)?;
                (&keys.ids[..], &keys.own_ids[..], keys.own_groups())
            }
            None => (&[][..], &[][..], 1),
        };
        for (index, (digest, collector)) in run.digests.iter().zip(&mut self.collectors).enumerate()
        {
            let input = digest.input(batch)?;
            if let Some(dropped) = input.dropped() {
                run.rows_skipped.add(dropped.count_set_bits());
                if index == 0 && run.is_grouped() {
                    run.numbering.mark(ids, &dropped);
                }
            }
            input.push(collector, ids, run.groups())?;
        }
        self.others
            .iter_mut()
            .try_for_each(|other| other.update(batch, own_ids, own_groups))
    }

    fn size(&self) -> usize {
        let sizes = self
            .collectors
            .iter()
            .map(Collector::size)
            .chain(self.others.iter().map(Other::size));
        sizes.chain(self.keys.iter().map(Keys::size)).sum()
    }

    /// Takes the collectors through a step that may block.
    async fn map_collectors<T: Send + 'static>(
        &mut self,
        step: impl Fn(Collector) -> datafusion_cuda_kernels::Result<T> + Send + 'static,
    ) -> Result<Vec<T>> {
        let collectors = std::mem::take(&mut self.collectors).into_iter();
        run_blocking(&self.run.job, move |_| {
            collectors
                .map(step)
                .collect::<Result<_, _>>()
                .map_err(kernel_error)
        })
        .await
    }

    /// Gives out this partition's rows as ordinary partial states.
    async fn give_up(
        mut self,
        batch_size: usize,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let groups = self.run.groups();
        let states = self
            .map_collectors(move |collector| collector.into_states(groups))
            .await?;
        self.output(&states, false, true, batch_size)
    }

    /// If the states are `shared` by all partitions, each group's must go out only once. Without keys,
    /// that is from the partition that `has_total`.
    fn output(
        self,
        states: &[States],
        shared: bool,
        has_total: bool,
        batch_size: usize,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (_timer, run) = (self.compute.timer(), &self.run);
        // The window may have been chosen after this partition's states were taken.
        let len = run.numbering.window_len().min(states[0].groups());
        let window = match shared {
            true => len * self.index / run.partitions..len * (self.index + 1) / run.partitions,
            false => 0..len,
        };
        let in_window = run
            .numbering
            .window_groups(window, |id| !states[0].get(id).is_empty())?;
        let mut hashed = match self.keys {
            Some(keys) => keys.into_groups(!shared)?,
            None => Some(Groups {
                keys: vec![],
                ids: vec![has_total.then_some(0)],
            }),
        };
        let mut others = Vec::new();
        match &mut hashed {
            Some(Groups { keys, ids }) if self.others.is_empty() => {
                let is_ours = BooleanBuffer::collect_bool(ids.len(), |row| ids[row].is_some());
                *keys = keys
                    .iter()
                    .map(|key| select(key, &is_ours))
                    .collect::<Result<_>>()?;
                ids.retain(Option::is_some);
            }
            Some(_) => {
                for other in self.others {
                    others.push((other.index, other.into_columns()?));
                }
            }
            None => {}
        }
        let mut batches = Vec::new();
        for (groups, others) in [(in_window, vec![]), (hashed, others)] {
            if let Some(groups) = groups {
                let batch = assemble(run, groups, states, others)?;
                let starts = (0..batch.num_rows()).step_by(batch_size);
                batches.extend(
                    starts.map(|start| {
                        Ok(batch.slice(start, batch_size.min(batch.num_rows() - start)))
                    }),
                );
            }
        }
        Ok(stream::iter(batches).boxed())
    }
}

/// The keys, then each aggregate's state in its place.
fn assemble(
    run: &Run,
    groups: Groups,
    states: &[States],
    mut columns: Vec<(usize, Vec<ArrayRef>)>,
) -> Result<RecordBatch> {
    for (digest, states) in run.digests.iter().zip(states) {
        for (index, fractions) in &digest.users {
            columns.push((*index, vec![digest.column(fractions, states, &groups.ids)]));
        }
    }
    columns.sort_by_key(|column| column.0);
    let columns = groups
        .keys
        .into_iter()
        .chain(columns.into_iter().flat_map(|column| column.1));
    Ok(RecordBatch::try_new(
        run.partial.schema(),
        columns.collect(),
    )?)
}

/// DataFusion's own partial aggregate, over what is left of the input.
fn leave_to_datafusion(
    run: &Run,
    input: SendableRecordBatchStream,
    context: Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let schema = run.partial.input().schema();
    let rest = Arc::new(Rest {
        schema: Arc::clone(&schema),
        input: Mutex::new(Some(input)),
    });
    let rest = StreamingTableExec::try_new(schema, vec![rest], None, [], false, None)?;
    rebuild(&run.partial, AggregateMode::Partial, Arc::new(rest))?.execute(0, context)
}

struct Rest {
    schema: SchemaRef,
    input: Mutex<Option<SendableRecordBatchStream>>,
}

impl PartitionStream for Rest {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let empty = || Box::pin(EmptyRecordBatchStream::new(Arc::clone(&self.schema))) as _;
        self.input.lock().take().unwrap_or_else(empty)
    }
}

impl std::fmt::Debug for Rest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Rest")
    }
}
