//! A join whose base is a plain table: which queries go to which rows, and whether a segment is worth building.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion_cuda_kernels::index::{Algorithm, building_pays};
use tokio::sync::mpsc;

use super::answers::Order;
use super::finder::{Exact, Queries, Temporary};
use super::join::{Chunk, Join};
use crate::layout::{Arrangement, Keys, Layout, Partition};
use crate::table::Table;

/// The part of the base whose vectors have one length.
struct Section<'a> {
    exact: Exact<'a>,
    order: Order<'a>,
    dim: usize,
    /// For the partition that starts at each row: how many queries it has had, and its segment.
    asked: HashMap<usize, usize>,
    segments: HashMap<usize, Temporary>,
}

impl Join {
    /// `expected` is how many queries the plan foresees, if it knows.
    pub fn run_on_table(
        self,
        base: Table,
        expected: usize,
        mut chunks: mpsc::Receiver<Table>,
    ) -> Result<()> {
        let timer = self.baseline.elapsed_compute().timer();
        let (spec, base) = (&self.spec, Arc::new(base));
        let mut keys = Keys::new(spec.keys);
        let arrangement = Arrangement {
            function: spec.function.name(),
            metric: spec.search.metric,
            first_key: spec.widths[1],
            ties: &spec.ties,
        };
        let layout = Layout::new(&arrangement, &base, &mut keys)?;
        self.reservation
            .try_grow(layout.order.as_deref().map_or(0, size_of_val))?;
        let section = |range: &Range<usize>| {
            let order = layout.order.as_ref().map(|order| &order[range.clone()]);
            let rows = order.map_or_else(|| base.rows(), |order| base.rows().ordered(order));
            Ok(Section {
                dim: (0..rows.len())
                    .map(|row| rows.row(row).len())
                    .find(|&dim| dim > 0)
                    .unwrap_or(0),
                exact: Exact::new(spec.function, &self.job, rows, spec.search)?,
                order,
                asked: HashMap::new(),
                segments: HashMap::new(),
            })
        };
        let mut sections = layout
            .sections
            .iter()
            .map(section)
            .collect::<Result<Vec<_>>>()?;
        timer.done();

        let (held, mut seen) = (self.reservation.new_empty(), 0);
        while let Some(queries) = chunks.blocking_recv() {
            let chunk = Chunk::new(&self, &queries, &base, None)?;
            seen += queries.len();
            let numbers = keys.number(&queries, spec.widths[0])?;
            keys.trim(layout.partitions.len())?;
            held.try_resize(keys.size())?;
            let partition = |(index, number)| (layout.partition_of(number), index as u32);
            let mut sorted: Vec<(Option<&Partition>, u32)> =
                numbers.into_iter().enumerate().map(partition).collect();
            sorted.sort_unstable();
            let section_of =
                |entry: &(Option<&Partition>, u32)| entry.0.map(|partition| partition.section);
            for run in sorted.chunk_by(|a, b| section_of(a) == section_of(b)) {
                let Some(section) = section_of(&run[0]).map(|section| &mut sections[section])
                else {
                    chunk.send_unmatched(&Vec::from_iter(run.iter().map(|entry| entry.1)))?;
                    continue;
                };
                let mut exact = Queries::default();
                for run in run.chunk_by(|a, b| a.0 == b.0) {
                    let indices = run.iter().map(|entry| entry.1);
                    let rows = run[0]
                        .0
                        .map_or(0..0, |partition| partition.rows.0..partition.rows.1);
                    let order = section.order.map(|order| &order[rows.clone()]);
                    let foreseen = |asked: usize| {
                        (asked as f64 * (expected.max(seen) as f64 / seen as f64)) as usize
                    };
                    match section.segment(&self, &base, &rows, run.len(), foreseen)? {
                        Some(segment) => {
                            let mut own = Queries::default();
                            own.extend(indices, &(0..rows.len()));
                            chunk.answer(segment, order, own)?;
                        }
                        None => exact.extend(indices, &rows),
                    }
                }
                chunk.answer(&mut section.exact, section.order, exact)?;
            }
        }
        Ok(())
    }
}

impl Section<'_> {
    /// The segment of a partition that has `queries` more, once all those foreseen for it pay for building one.
    fn segment(
        &mut self,
        join: &Join,
        base: &Arc<Table>,
        rows: &Range<usize>,
        queries: usize,
        foreseen: impl Fn(usize) -> usize,
    ) -> Result<Option<&mut Temporary>> {
        let request = join.spec.request();
        if request.algorithm == Algorithm::Exact {
            return Ok(None);
        }
        let vacancy = match self.segments.entry(rows.start) {
            Entry::Occupied(built) => return Ok(Some(built.into_mut())),
            Entry::Vacant(vacancy) => vacancy,
        };
        let before = self.asked.get(&rows.start).copied().unwrap_or(0);
        self.asked.insert(rows.start, before + queries);
        if !building_pays(
            &join.job,
            &request,
            rows.len(),
            self.dim,
            foreseen(before + queries),
        ) {
            return Ok(None);
        }
        let _timer = join.baseline.elapsed_compute().timer();
        let order = self.order.map(|order| &order[rows.clone()]);
        let built = Temporary::build(join.spec.function, &join.job, request, base, order)?;
        let info = built.segment.info();
        join.reservation.try_grow(info.host_bytes)?;
        if !self.exact.has_run() {
            join.tally.invalid.add(info.invalid_rows);
            self.exact.counted += info.invalid_rows;
        }
        Ok(Some(vacancy.insert(built)))
    }
}
