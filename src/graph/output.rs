//! Runs the kernels, and turns what they find into batches.

use std::sync::{Arc, mpsc};
use std::thread;

use datafusion::arrow::array::{ArrayRef, Float64Array, RecordBatch, UInt32Array, UInt64Array};
use datafusion::arrow::compute::take;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::metrics::{BaselineMetrics, RecordOutput};
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::graph::{Lists, Report, Share, components};
use rayon::prelude::*;
use tokio::sync::mpsc::Sender;

use super::exec::Spec;
use super::nodes::{Nodes, Section};
use crate::execution::failure;
use crate::planner::TableFunction;

pub(super) struct Output {
    pub spec: Arc<Spec>,
    pub job: Job,
    pub batch_size: usize,
    /// How many batches are built at a time.
    pub wave: usize,
    /// The rows of each partition whose edges this task gives.
    pub share: Share,
    pub sender: Sender<Result<RecordBatch>>,
    pub baseline: BaselineMetrics,
    pub reservation: MemoryReservation,
}

impl Output {
    /// A second thread builds the batches, so that the search need not pause for them.
    pub fn edges(
        &self,
        nodes: &Nodes,
        sections: &[Section<'_>],
        report: &mut Report,
    ) -> Result<()> {
        thread::scope(|scope| {
            let (sender, found) = mpsc::sync_channel::<(&Section<'_>, Lists)>(1);
            let write = || {
                (found.into_iter())
                    .try_for_each(|(section, lists)| self.send_edges(nodes, section, &lists))
            };
            let writer = thread::Builder::new()
                .name("cuda-graph".into())
                .spawn_scoped(scope, write)?;
            let built = sections.iter().try_for_each(|section| {
                let mut sink = |lists| sender.send((section, lists)).map_err(|_| Error::Cancelled);
                (self.spec.graph).build_share(
                    self.share,
                    &self.job,
                    &section.rows,
                    &section.parts,
                    report,
                    &mut sink,
                )
            });
            drop(sender);
            writer
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            built.map_err(failure(self.spec.function.name()))
        })
    }

    fn send_edges(&self, nodes: &Nodes, section: &Section<'_>, lists: &Lists) -> Result<()> {
        // The number of edges before each list, and then the total.
        let mut starts = vec![0];
        lists
            .iter()
            .for_each(|list| starts.push(starts[starts.len() - 1] + list.degree()));
        let edges = starts[lists.len()];
        // Faulting in fresh pages is most of the time, so lists of one length share their ranks.
        let degree = lists.iter().next().map_or(0, |list| list.degree());
        let cycle = (lists.iter().all(|list| list.degree() == degree)).then(|| {
            let ranks = (1..degree as u64 + 1).cycle();
            UInt64Array::from(Vec::from_iter(
                ranks.take(self.batch_size.min(edges) + degree),
            ))
        });
        self.send(edges, |first, len| {
            let (mut sources, mut targets) = (Vec::with_capacity(len), Vec::with_capacity(len));
            let mut ranks = Vec::with_capacity(if cycle.is_some() { 0 } else { len });
            let mut distances = Vec::with_capacity(len);
            let mut index = starts.partition_point(|&start| start <= first) - 1;
            while sources.len() < len {
                let (list, skipped) = (lists.get(index), first + sources.len() - starts[index]);
                let count = (list.degree() - skipped).min(len - sources.len());
                let matches = list.own.iter().chain(list.others).skip(skipped).take(count);
                sources.resize(sources.len() + count, section.input_row(list.source));
                targets.extend(matches.clone().map(|found| section.input_row(found.row)));
                if cycle.is_none() {
                    ranks.extend(skipped as u64 + 1..(skipped + count) as u64 + 1);
                }
                distances.extend(matches.map(|found| found.distance));
                index += 1;
            }
            Ok(vec![
                ids(nodes, sources)?,
                ids(nodes, targets)?,
                Arc::new(match &cycle {
                    Some(cycle) => cycle.slice(first % degree, len),
                    None => UInt64Array::from(ranks),
                }),
                Arc::new(Float64Array::from(distances)),
            ])
        })
    }

    /// Every row of the input, in its order.
    pub fn clusters(
        &self,
        nodes: &Nodes,
        sections: &[Section<'_>],
        report: &mut Report,
    ) -> Result<()> {
        let rows = nodes.ids.len();
        self.reservation.try_grow(2 * rows * size_of::<u32>())?;
        let (mut clusters, mut sizes) = (Vec::from_iter(0..rows as u32), vec![0u32; rows]);
        for section in sections {
            let lowest = components(
                &self.job,
                &self.spec.graph.search,
                &section.rows,
                &section.parts,
                report,
            );
            for (row, lowest) in lowest
                .map_err(failure(self.spec.function.name()))?
                .into_iter()
                .enumerate()
            {
                clusters[section.input_row(row) as usize] = section.input_row(lowest as usize);
            }
        }
        clusters
            .iter()
            .for_each(|&cluster| sizes[cluster as usize] += 1);
        self.send(rows, |first, len| {
            let clusters = &clusters[first..first + len];
            let sizes = clusters
                .iter()
                .map(|&cluster| u64::from(sizes[cluster as usize]));
            Ok(vec![
                nodes.ids.slice(first, len),
                ids(nodes, clusters.to_vec())?,
                Arc::new(UInt64Array::from_iter_values(sizes)),
            ])
        })
    }

    /// Sends `rows` rows in order. `columns(first, len)` is called on several threads.
    fn send(
        &self,
        rows: usize,
        columns: impl Fn(usize, usize) -> Result<Vec<ArrayRef>> + Sync,
    ) -> Result<()> {
        let build = |&first: &usize| {
            let columns = columns(first, self.batch_size.min(rows - first))?;
            Ok(RecordBatch::try_new(
                Arc::clone(&self.spec.schema),
                columns,
            )?)
        };
        for wave in Vec::from_iter((0..rows).step_by(self.batch_size)).chunks(self.wave) {
            for batch in wave.par_iter().map(build).collect::<Result<Vec<_>>>()? {
                let sent = self
                    .sender
                    .blocking_send(Ok(batch.record_output(&self.baseline)));
                sent.map_err(|_| failure(self.spec.function.name())(Error::Cancelled))?;
            }
        }
        Ok(())
    }
}

fn ids(nodes: &Nodes, rows: Vec<u32>) -> Result<ArrayRef> {
    Ok(take(&nodes.ids, &UInt32Array::from(rows), None)?)
}
