//! The query's other aggregates, run for one partition as DataFusion would.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::filter;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_plan::aggregates::AggregateExec;

use super::shared_digest::{Arguments, shareable};

pub(super) struct Other {
    /// Its place among the aggregates.
    pub index: usize,
    arguments: Arguments,
    state: State,
}

enum State {
    Grouped(Box<dyn GroupsAccumulator>),
    Single(Box<dyn Accumulator>),
}

impl Other {
    pub fn all_of(partial: &AggregateExec) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (index, (aggregate, filter)) in partial
            .aggr_expr()
            .iter()
            .zip(partial.filter_expr())
            .enumerate()
        {
            let state = if shareable(aggregate).is_some() {
                continue;
            } else if partial.group_expr().expr().is_empty() {
                State::Single(aggregate.create_accumulator()?)
            } else if aggregate.groups_accumulator_supported() {
                State::Grouped(aggregate.create_groups_accumulator()?)
            } else {
                let aggregate = Arc::clone(aggregate);
                State::Grouped(Box::new(GroupsAccumulatorAdapter::new(move || {
                    aggregate.create_accumulator()
                })))
            };
            let arguments = Arguments {
                columns: aggregate.expressions(),
                filter: filter.clone(),
            };
            all.push(Self {
                index,
                arguments,
                state,
            });
        }
        Ok(all)
    }

    pub fn update(
        &mut self,
        batch: &RecordBatch,
        group_indices: &[usize],
        groups: usize,
    ) -> Result<()> {
        let (columns, mask) = self.arguments.evaluate(batch)?;
        match (&mut self.state, &mask) {
            (State::Grouped(state), mask) => {
                state.update_batch(&columns, group_indices, mask.as_ref(), groups)
            }
            (State::Single(state), None) => state.update_batch(&columns),
            (State::Single(state), Some(mask)) => {
                let passed = columns.iter().map(|column| filter(column, mask));
                state.update_batch(&passed.collect::<Result<Vec<_>, _>>()?)
            }
        }
    }

    pub fn size(&self) -> usize {
        match &self.state {
            State::Grouped(state) => state.size(),
            State::Single(state) => state.size(),
        }
    }

    pub fn into_columns(self) -> Result<Vec<ArrayRef>> {
        match self.state {
            State::Grouped(mut state) => state.state(EmitTo::All),
            State::Single(mut state) => state.state()?.iter().map(ScalarValue::to_array).collect(),
        }
    }
}
