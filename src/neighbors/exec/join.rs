//! The join's work, on one thread that may block: searching, ranking and sending the result.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::cast::{as_boolean_array, as_float64_array};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::metrics::{BaselineMetrics, Count, RecordOutput};
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::neighbors::{Group, Match, Search, Searcher};
use rayon::prelude::*;
use tokio::sync::mpsc;

use super::base::{Arrangement, Keys, Layout, Partition, Table};
use super::gather::{Gather, Pair};
use super::{NAME, NullDistances, Spec, sql_radius};
use crate::execution::failure;

/// The pairs that are tested against the condition at a time.
const TESTED_PAIRS: usize = 8192;
/// A query whose condition left it too few matches is searched again with this many times the k.
const DEEPENING: usize = 8;

pub(super) struct Join {
    pub spec: Arc<Spec>,
    pub job: Job,
    pub batch_size: usize,
    /// How many batches are built at a time.
    pub wave: usize,
    pub output: mpsc::Sender<Result<RecordBatch>>,
    pub baseline: BaselineMetrics,
    pub invalid: Count,
    pub reservation: MemoryReservation,
}

/// The part of the base whose vectors have one length.
struct Section<'a> {
    searcher: Searcher<'a>,
    order: Order<'a>,
    /// Whether the section's invalid rows are in the metric.
    is_counted: bool,
}

/// The base's row for each row of a search, unless they are the same.
type Order<'a> = Option<&'a [u32]>;

/// A query of a chunk, and the rows of its section that it may match.
#[derive(Clone)]
struct Query {
    index: u32,
    rows: Range<usize>,
}

impl Join {
    pub fn run(self, base: Table, mut chunks: mpsc::Receiver<Table>) -> Result<()> {
        let timer = self.baseline.elapsed_compute().timer();
        let mut keys = Keys::new(self.spec.keys);
        let arrangement = Arrangement {
            function: NAME,
            metric: self.spec.search.metric,
            first_key: self.spec.widths[1],
            ties: &self.spec.ties,
        };
        let layout = Layout::new(&arrangement, &base, &mut keys)?;
        self.reservation
            .try_grow(layout.order.as_deref().map_or(0, size_of_val))?;
        let section = |range: &Range<usize>| {
            let order = layout.order.as_ref().map(|order| &order[range.clone()]);
            let rows = order.map_or_else(|| base.rows(), |order| base.rows().ordered(order));
            Ok(Section {
                searcher: Searcher::new(
                    &self.job,
                    rows,
                    Search {
                        k: 1,
                        ..self.spec.search
                    },
                )?,
                order,
                is_counted: false,
            })
        };
        let mut sections = layout
            .sections
            .iter()
            .map(section)
            .collect::<Result<Vec<_>, Error>>()
            .map_err(failure(NAME))?;
        timer.done();

        let held = self.reservation.new_empty();
        while let Some(queries) = chunks.blocking_recv() {
            if let Some((column, batch)) = self.spec.radius_column.zip(queries.batches.first()) {
                let radius = as_float64_array(batch.column(column))?
                    .iter()
                    .next()
                    .flatten();
                let radius = radius.map_or(f64::NEG_INFINITY, sql_radius);
                sections
                    .iter_mut()
                    .for_each(|section| section.searcher.set_radius(radius));
            }
            let numbers = keys.number(&queries, self.spec.widths[0])?;
            held.try_resize(keys.size())?;
            let partition = |(index, number)| (layout.partition_of(number), index as u32);
            let mut sorted: Vec<(Option<&Partition>, u32)> =
                numbers.into_iter().enumerate().map(partition).collect();
            sorted.sort_unstable();
            let mut chunk = Chunk {
                join: &self,
                gather: Gather {
                    spec: &self.spec,
                    queries: &queries,
                    base: &base,
                },
                shares: Vec::new(),
                last_rows: 0,
            };
            let section_of =
                |entry: &(Option<&Partition>, u32)| entry.0.map(|partition| partition.section);
            for run in sorted.chunk_by(|a, b| section_of(a) == section_of(b)) {
                let query = |&(partition, index): &(Option<&Partition>, u32)| Query {
                    index,
                    rows: partition.map_or(0..0, |partition| partition.rows.0..partition.rows.1),
                };
                match section_of(&run[0]) {
                    Some(section) => {
                        chunk.answer(&mut sections[section], run.iter().map(query).collect())?
                    }
                    None => run
                        .iter()
                        .try_for_each(|&(_, index)| chunk.push(index, Vec::new(), None))?,
                }
            }
            chunk.flush()?;
        }
        Ok(())
    }
}

/// The answering of one chunk of queries.
struct Chunk<'a> {
    join: &'a Join,
    gather: Gather<'a>,
    /// Answers that are not yet sent, in shares of about a batch, and the rows of the last share.
    shares: Vec<Vec<Answer<'a>>>,
    last_rows: usize,
}

struct Answer<'a> {
    query: u32,
    matches: Vec<Match>,
    order: Order<'a>,
}

impl<'a> Chunk<'a> {
    /// Without a condition one search answers every query. With one, the search goes deeper for each
    /// query until k of its candidates pass, or it has no more.
    fn answer<'s: 'a>(&mut self, section: &mut Section<'s>, mut queries: Vec<Query>) -> Result<()> {
        let Join {
            spec,
            invalid,
            baseline,
            reservation,
            ..
        } = self.join;
        let k = spec.search.k;
        let mut depth = if spec.condition.is_some() {
            k.saturating_mul(2)
        } else {
            k
        }
        .max(1);
        let (mut is_first_round, held) = (true, reservation.new_empty());
        while !queries.is_empty() {
            let order: Vec<_> = queries.iter().map(|query| query.index).collect();
            let (rows, groups) = (self.gather.queries.rows().ordered(&order), groups(&queries));
            section.searcher.set_k(depth);
            let (mut next, mut unfinished) = (0, Vec::new());
            while next < queries.len() {
                let timer = baseline.elapsed_compute().timer();
                let found = section
                    .searcher
                    .search(&rows, &groups, next)
                    .map_err(failure(NAME))?;
                if !std::mem::replace(&mut section.is_counted, true) {
                    invalid.add(found.invalid_rows.len());
                }
                if is_first_round {
                    invalid.add(found.valid_queries.iter().filter(|valid| !**valid).count());
                }
                let (answered, mut lists) = (&queries[found.queries.clone()], found.matches);
                for ((query, list), &is_valid) in
                    answered.iter().zip(&mut lists).zip(&found.valid_queries)
                {
                    add_null_distances(
                        list,
                        spec.nulls,
                        depth,
                        &query.rows,
                        is_valid.then_some(found.invalid_rows),
                    );
                }
                held.resize(lists.iter().map(|list| size_of_val(&list[..])).sum());
                let is_whole = |(query, list): (&Query, &Vec<Match>)| {
                    list.len() < depth || list.len() == query.rows.len()
                };
                let whole: Vec<_> = answered.iter().zip(&lists).map(is_whole).collect();
                self.filter(answered, &mut lists, section.order)?;
                timer.done();

                for ((query, list), is_whole) in answered.iter().zip(lists).zip(whole) {
                    match is_whole || list.len() >= k {
                        true => self.push(query.index, list, section.order)?,
                        false => unfinished.push(query.clone()),
                    }
                }
                next = found.queries.end;
            }
            (queries, depth, is_first_round) = (unfinished, depth.saturating_mul(DEEPENING), false);
        }
        Ok(())
    }

    /// Drops the candidates that fail the condition.
    fn filter(&self, queries: &[Query], lists: &mut [Vec<Match>], order: Order<'_>) -> Result<()> {
        let Some(condition) = &self.join.spec.condition else {
            return Ok(());
        };
        let total: usize = lists.iter().map(Vec::len).sum();
        let share = (lists.len() * TESTED_PAIRS / total.max(1)).max(1);
        queries
            .par_chunks(share)
            .zip(lists.par_chunks_mut(share))
            .try_for_each(|(queries, lists)| {
                let pairs = queries
                    .iter()
                    .zip(&*lists)
                    .flat_map(|(query, list)| pairs(query.index, list, order));
                let mut passed = Vec::new();
                for pairs in pairs.collect::<Vec<_>>().chunks(TESTED_PAIRS) {
                    self.join.job.check().map_err(failure(NAME))?;
                    let batch = self
                        .gather
                        .batch(pairs, &condition.columns, &condition.schema)?;
                    let verdicts = condition
                        .predicate
                        .evaluate(&batch)?
                        .into_array(pairs.len())?;
                    passed.extend(
                        as_boolean_array(&verdicts)?
                            .iter()
                            .map(|verdict| verdict == Some(true)),
                    );
                }
                let mut passed = passed.into_iter();
                lists
                    .iter_mut()
                    .for_each(|list| list.retain(|_| passed.next() == Some(true)));
                Ok(())
            })
    }

    fn push(&mut self, query: u32, mut matches: Vec<Match>, order: Order<'a>) -> Result<()> {
        let Join {
            spec,
            batch_size,
            wave,
            ..
        } = self.join;
        matches.truncate(spec.search.k);
        let rows = matches.len().max(spec.keep_unmatched.into());
        if rows == 0 {
            return Ok(());
        }
        let answer = Answer {
            query,
            matches,
            order,
        };
        match self.shares.last_mut() {
            Some(share) if self.last_rows + rows <= *batch_size => {
                share.push(answer);
                self.last_rows += rows;
            }
            _ => {
                if self.shares.len() >= *wave || self.last_rows > *batch_size {
                    self.flush()?;
                }
                self.shares.push(vec![answer]);
                self.last_rows = rows;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let Join {
            spec,
            batch_size,
            wave,
            output,
            baseline,
            ..
        } = self.join;
        let expand = |share: Vec<Answer<'_>>| {
            let mut all =
                Vec::with_capacity(share.iter().map(|answer| answer.matches.len().max(1)).sum());
            for Answer {
                query,
                matches,
                order,
            } in share
            {
                all.extend(pairs(query, &matches, order));
                all.extend(matches.is_empty().then_some(Pair::unmatched(query)));
            }
            all
        };
        let columns = Vec::from_iter(0..spec.schema.fields().len());
        let build = |pairs: &[Pair]| self.gather.batch(pairs, &columns, &spec.schema);
        let send = |batches: Vec<RecordBatch>| {
            let sent = batches
                .into_iter()
                .try_for_each(|batch| output.blocking_send(Ok(batch.record_output(baseline))));
            sent.map_err(|_| failure(NAME)(Error::Cancelled))
        };
        // Only the last share can be longer than a batch, and it is then one query's.
        let long = self
            .shares
            .pop_if(|_| self.last_rows > *batch_size)
            .map(expand);
        let timer = baseline.elapsed_compute().timer();
        let batches = self
            .shares
            .par_drain(..)
            .map(|share| build(&expand(share)))
            .collect::<Result<_>>()?;
        timer.done();
        send(batches)?;
        for pairs in long
            .unwrap_or_default()
            .chunks(batch_size.saturating_mul(*wave))
        {
            send(
                pairs
                    .par_chunks(*batch_size)
                    .map(build)
                    .collect::<Result<_>>()?,
            )?;
        }
        self.last_rows = 0;
        Ok(())
    }
}

fn pairs<'a>(
    query: u32,
    matches: &'a [Match],
    order: Order<'a>,
) -> impl Iterator<Item = Pair> + 'a {
    (1..).zip(matches).map(move |(rank, found)| Pair {
        query,
        row: order.map_or(found.row as u32, |order| order[found.row]),
        rank,
        distance: found.distance,
    })
}

/// The runs of queries that share their rows.
fn groups(queries: &[Query]) -> Vec<Group> {
    let mut end = 0;
    let group = |run: &[Query]| {
        end += run.len();
        Group {
            queries: end - run.len()..end,
            rows: run[0].rows.clone(),
        }
    };
    queries
        .chunk_by(|a, b| a.rows == b.rows)
        .map(group)
        .collect()
}

/// Adds the pairs that have no distance, where they sort among the first `depth`. Those are the query's
/// with the `invalid` rows, or with all its rows if it is itself invalid.
fn add_null_distances(
    list: &mut Vec<Match>,
    nulls: NullDistances,
    depth: usize,
    rows: &Range<usize>,
    invalid: Option<&[usize]>,
) {
    let (place, room) = match nulls {
        NullDistances::Skip => return,
        NullDistances::First => (0, depth),
        NullDistances::Last => (list.len(), depth - list.len()),
    };
    let null = |row| Match {
        distance: f64::NAN,
        row,
    };
    let added: Vec<_> = match invalid {
        None => rows.clone().take(room).map(null).collect(),
        Some(invalid) => {
            let from_first = invalid[invalid.partition_point(|&row| row < rows.start)..]
                .iter()
                .copied();
            from_first
                .take_while(|&row| row < rows.end)
                .take(room)
                .map(null)
                .collect()
        }
    };
    list.splice(place..place, added);
    list.truncate(depth);
}
