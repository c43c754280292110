//! Calls that differ only in p share one digest.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use datafusion::common::cast::as_boolean_array;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion_cuda_kernels::digest::{Output, State, States};

use crate::config::Settings;
use crate::percentile::call::{Call, state_column};
use crate::percentile::function::DigestAggregate;
use crate::percentile::input::Input;

#[derive(Debug)]
pub(super) struct SharedDigest {
    /// With the fractions of all the calls.
    pub call: Call,
    pub settings: Settings,
    /// The aggregate of each call, and its part of the fractions.
    pub users: Vec<(usize, Range<usize>)>,
    arguments: Arguments,
}

/// What an aggregate reads of each batch.
#[derive(Debug, PartialEq)]
pub(super) struct Arguments {
    pub columns: Vec<Arc<dyn PhysicalExpr>>,
    pub filter: Option<Arc<dyn PhysicalExpr>>,
}

impl Arguments {
    /// Expressions see only the rows that pass the filter, which may be there to keep them from failing.
    pub fn evaluate(&self, batch: &RecordBatch) -> Result<(Vec<ArrayRef>, Option<BooleanArray>)> {
        let rows = batch.num_rows();
        let passing = |filter: &Arc<dyn PhysicalExpr>| {
            as_boolean_array(&filter.evaluate(batch)?.into_array(rows)?).cloned()
        };
        let filter = self.filter.as_ref().map(passing).transpose()?;
        let evaluate = |expr: &Arc<dyn PhysicalExpr>| match &filter {
            Some(filter) if !expr.children().is_empty() => {
                expr.evaluate_selection(batch, filter)?.into_array(rows)
            }
            _ => expr.evaluate(batch)?.into_array(rows),
        };
        Ok((
            self.columns.iter().map(evaluate).collect::<Result<_>>()?,
            filter,
        ))
    }
}

/// Our function, unless the call must keep its own rows.
pub(super) fn shareable(aggregate: &AggregateFunctionExpr) -> Option<&DigestAggregate> {
    DigestAggregate::of(aggregate.fun()).filter(|_| !aggregate.is_distinct())
}

impl SharedDigest {
    pub fn all_of(partial: &AggregateExec) -> Result<Vec<Self>> {
        let mut all: Vec<Self> = Vec::new();
        for (index, (aggregate, filter)) in partial
            .aggr_expr()
            .iter()
            .zip(partial.filter_expr())
            .enumerate()
        {
            let Some(function) = shareable(aggregate) else {
                continue;
            };
            let mut columns = aggregate.expressions();
            let call =
                function.call(&columns[0].data_type(&partial.input().schema())?, &columns)?;
            columns.truncate(call.kind.columns());
            let arguments = Arguments {
                columns,
                filter: filter.clone(),
            };
            let is_alike = |other: &&mut Self| {
                let (ours, theirs) = (&call.spec, &other.call.spec);
                let outputs = [ours, theirs].map(|spec| spec.output == Output::Digest);
                other.arguments == arguments
                    && !arguments
                        .columns
                        .iter()
                        .chain(&arguments.filter)
                        .any(is_volatile)
                    && ours.centroids == theirs.centroids
                    && outputs[0] == outputs[1]
            };
            if let Some(shared) = all.iter_mut().find(is_alike) {
                let start = shared.call.spec.fractions().len();
                if let Output::Percentiles(fractions) = &mut shared.call.spec.output {
                    fractions.extend(call.spec.fractions());
                }
                shared
                    .users
                    .push((index, start..shared.call.spec.fractions().len()));
            } else {
                let users = vec![(index, 0..call.spec.fractions().len())];
                let settings = function.settings.clone().unwrap_or_default();
                all.push(Self {
                    call,
                    settings,
                    users,
                    arguments,
                });
            }
        }
        Ok(all)
    }

    pub fn input(&self, batch: &RecordBatch) -> Result<Input> {
        let (columns, filter) = self.arguments.evaluate(batch)?;
        Input::new(&self.call, &columns, filter.as_ref())
    }

    /// One call's states for the listed groups. A group that is absent gets an empty state.
    pub fn column(
        &self,
        fractions: &Range<usize>,
        states: &States,
        ids: &[Option<u32>],
    ) -> ArrayRef {
        let domain = self.call.value.domain;
        let words = fractions.start * domain.words()..fractions.end * domain.words();
        let mut column = States::with_capacity(ids.len(), ids.len() * (words.len() + 1));
        for id in ids {
            let state = id.map_or(&[][..], |id| states.get(id as usize));
            match State::answer_in(state) {
                Some(values) => column.push_answer(&values[words.clone()]),
                None => column.push(state),
            }
        }
        state_column(column)
    }
}
