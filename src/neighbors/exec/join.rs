//! The join's work, on one thread that may block: searching, ranking and sending the result.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::cast::{as_boolean_array, as_float64_array};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::metrics::{BaselineMetrics, RecordOutput};
use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::neighbors::Match;
use rayon::prelude::*;
use tokio::sync::mpsc;

use super::answers::{Answers, Lists, Order};
use super::finder::{Finder, Queries, Question};
use super::gather::Gather;
use super::tally::Tally;
use super::{NullDistances, Spec, sql_radius};
use crate::execution::failure;
use crate::index::snapshot::Contents;
use crate::index::{Formula, IndexBase, IndexFinder};
use crate::table::Table;

/// The pairs that are tested against the condition at a time.
const TESTED_PAIRS: usize = 8192;
/// A query that is left short of matches is searched again with this many times the k.
const DEEPENING: usize = 8;

pub(super) struct Join {
    pub spec: Arc<Spec>,
    pub job: Job,
    pub batch_size: usize,
    /// How many batches are built at a time.
    pub wave: usize,
    pub output: mpsc::Sender<Result<RecordBatch>>,
    pub baseline: BaselineMetrics,
    pub tally: Tally,
    pub reservation: MemoryReservation,
}

impl Join {
    pub fn run_on_index(
        self,
        base: &IndexBase,
        contents: &Contents,
        mut chunks: mpsc::Receiver<Table>,
    ) -> Result<()> {
        let timer = self.baseline.elapsed_compute().timer();
        let schema = &base.snapshot.definition.schema;
        let formula = |expr| Formula::new(expr, schema);
        let formulas = base
            .columns
            .iter()
            .map(formula)
            .collect::<Result<Vec<_>>>()?;
        let filter = base.filter.as_ref().map(formula).transpose()?;
        let selection = contents.select(&self.job, filter.as_ref())?;
        let ties = formulas[self.spec.widths[1]..]
            .iter()
            .zip(self.spec.ties.iter().copied());
        let mut finder = IndexFinder::new(
            self.spec.function.name(),
            &self.job,
            contents,
            &selection,
            self.spec.request(),
            ties.collect(),
        );
        self.tally.invalid.add(finder.invalid_rows().count());
        timer.done();
        while let Some(queries) = chunks.blocking_recv() {
            let chunk = Chunk::new(&self, &queries, &contents.table, Some(&formulas))?;
            chunk.answer(
                &mut finder,
                None,
                Queries::all(queries.len(), 0..contents.table.len()),
            )?;
        }
        Ok(())
    }
}

/// The answering of one chunk of queries.
pub(super) struct Chunk<'a> {
    join: &'a Join,
    gather: Gather<'a>,
    radius: f64,
}

impl<'a> Chunk<'a> {
    pub fn new(
        join: &'a Join,
        queries: &'a Table,
        base: &'a Table,
        formulas: Option<&'a [Formula]>,
    ) -> Result<Self> {
        let spec = &*join.spec;
        let radius = match spec.radius_column.zip(queries.batches.first()) {
            Some((column, batch)) => {
                let radius = as_float64_array(batch.column(column))?
                    .iter()
                    .next()
                    .flatten();
                radius.map_or(f64::NEG_INFINITY, sql_radius)
            }
            None => spec.search.radius,
        };
        let gather = Gather {
            spec,
            queries,
            base,
            formulas,
        };
        Ok(Self {
            join,
            gather,
            radius,
        })
    }

    /// Mostly one search answers every query. Under a condition or a radius, the search goes deeper for
    /// each query until k of its candidates pass, or it has no more.
    pub fn answer(
        &self,
        finder: &mut impl Finder,
        order: Order<'_>,
        mut queries: Queries,
    ) -> Result<()> {
        let Join {
            spec,
            tally,
            baseline,
            reservation,
            ..
        } = self.join;
        let k = spec.search.k;
        if k == 0 {
            return self.send_unmatched(&queries.indices);
        }
        let mut depth = k.saturating_mul(if spec.condition.is_some() { 2 } else { 1 });
        if self.radius < f64::INFINITY {
            depth = depth.min(finder.radius_depth());
        }
        let (mut is_first_round, held) = (true, reservation.new_empty());
        while !queries.indices.is_empty() {
            let (mut first, mut unfinished) = (0, Queries::default());
            while first < queries.indices.len() {
                let timer = baseline.elapsed_compute().timer();
                let question = Question {
                    table: self.gather.queries,
                    queries: &queries,
                    first,
                    k: depth,
                    radius: self.radius,
                };
                let round = finder.find(&question)?;
                tally.add(&round, is_first_round);
                let indices = &queries.indices[first..][..round.lists.len()];
                let lists =
                    self.with_null_distances(round.lists, &round.valid_queries, finder, &question)?;
                held.resize(lists.size());
                let full = round.report.full_at(depth);
                let may_fall_short = depth < k || spec.condition.is_some();
                let has_more = |&list: &usize| {
                    lists.len_of(list) >= full && depth < queries.rows_of(first + list).len()
                };
                let mut short =
                    Vec::from_iter((0..lists.len() * usize::from(may_fall_short)).filter(has_more));
                let lists = self.filter(indices, lists, order)?;
                short.retain(|&list| lists.len_of(list) < k);
                timer.done();

                let rows = |list: usize| match short.binary_search(&list) {
                    Ok(_) => 0,
                    Err(_) => lists.len_of(list).min(k).max(spec.keep_unmatched.into()),
                };
                self.send(&Answers::new(indices, &lists, order, rows))?;
                for &list in &short {
                    unfinished.extend([indices[list]], queries.rows_of(first + list));
                }
                first += indices.len();
            }
            (queries, depth, is_first_round) = (unfinished, depth.saturating_mul(DEEPENING), false);
        }
        Ok(())
    }

    /// Adds the pairs that have no distance, where they sort among the first k.
    fn with_null_distances(
        &self,
        lists: Lists,
        valid: &[bool],
        finder: &impl Finder,
        question: &Question<'_>,
    ) -> Result<Lists> {
        let nulls = self.join.spec.nulls;
        let is_full = |list| lists.len_of(list) >= question.k;
        if nulls == NullDistances::Skip
            || (nulls == NullDistances::Last && (0..lists.len()).all(is_full))
        {
            return Ok(lists);
        }
        let mut lists = lists.into_nested();
        for (query, (list, &is_valid)) in (question.first..).zip(lists.iter_mut().zip(valid)) {
            let place = if nulls == NullDistances::First {
                0
            } else {
                list.len()
            };
            let rows = finder.without_distance(
                question.queries.rows_of(query),
                is_valid,
                question.k - place,
            )?;
            let null = |row| Match {
                distance: f64::NAN,
                row,
            };
            list.splice(place..place, rows.into_iter().map(null));
            list.truncate(question.k);
        }
        Ok(Lists::Nested(lists))
    }

    /// Drops the candidates that fail the condition.
    fn filter(&self, queries: &[u32], lists: Lists, order: Order<'_>) -> Result<Lists> {
        let Join { spec, job, .. } = self.join;
        let Some(condition) = &spec.condition else {
            return Ok(lists);
        };
        let answers = Answers::new(queries, &lists, order, |list| lists.len_of(list));
        let test = |span: Range<usize>| {
            job.check().map_err(failure(spec.function.name()))?;
            let batch =
                self.gather
                    .batch(&answers.pairs(span), &condition.columns, &condition.schema)?;
            let verdicts = condition
                .predicate
                .evaluate(&batch)?
                .into_array(batch.num_rows())?;
            Ok(as_boolean_array(&verdicts)?.clone())
        };
        let verdicts = answers
            .spans(TESTED_PAIRS)
            .into_par_iter()
            .map(test)
            .collect::<Result<Vec<_>>>()?;
        let (mut verdicts, mut lists) = (verdicts.iter().flatten(), lists.into_nested());
        for list in &mut lists {
            list.retain(|_| verdicts.next() == Some(Some(true)));
        }
        Ok(Lists::Nested(lists))
    }

    /// Sends a row for each of these queries, if the join keeps those that have no match.
    pub fn send_unmatched(&self, queries: &[u32]) -> Result<()> {
        let lists = Lists::Nested(vec![Vec::new(); queries.len()]);
        self.send(&Answers::new(queries, &lists, None, |_| {
            self.join.spec.keep_unmatched.into()
        }))
    }

    fn send(&self, answers: &Answers<'_>) -> Result<()> {
        let Join {
            spec,
            batch_size,
            wave,
            output,
            baseline,
            ..
        } = self.join;
        let columns = Vec::from_iter(0..spec.schema.fields().len());
        let build = |span: &Range<usize>| {
            self.gather
                .batch(&answers.pairs(span.clone()), &columns, &spec.schema)
        };
        for spans in answers.spans(*batch_size).chunks(*wave) {
            let timer = baseline.elapsed_compute().timer();
            let batches: Vec<_> = spans.par_iter().map(build).collect::<Result<_>>()?;
            timer.done();
            for batch in batches {
                let sent = output.blocking_send(Ok(batch.record_output(baseline)));
                sent.map_err(|_| failure(spec.function.name())(Error::Cancelled))?;
            }
        }
        Ok(())
    }
}
