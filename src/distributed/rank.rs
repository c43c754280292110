//! Keeps each query's k best matches among those of all shards, and ranks them again.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{Array, BooleanArray, RecordBatch, UInt64Array};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::cast::as_uint64_array;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

use super::Plan;
use crate::codec::Portable;

/// In its input a query's rows are together, best first. A row without a rank says that a shard had no
/// match, and comes last. One such row is kept for a query that has no others.
#[derive(Debug)]
pub(super) struct RankExec {
    input: Plan,
    ranking: Ranking,
    properties: Arc<PlanProperties>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Ranking {
    pub k: usize,
    pub query_column: usize,
    pub rank_column: usize,
}

impl RankExec {
    pub fn new(input: Plan, ranking: Ranking) -> Self {
        let properties = PlanProperties::clone(input.properties())
            .with_eq_properties(EquivalenceProperties::new(input.schema()));
        Self {
            input,
            ranking,
            properties: Arc::new(properties),
        }
    }
}

impl Ranking {
    /// `last` is the previous row's query, and how many rows that has had.
    fn apply(self, batch: &RecordBatch, last: &mut Option<(u64, u64)>) -> Result<RecordBatch> {
        let (queries, matched) = (
            as_uint64_array(batch.column(self.query_column))?,
            batch.column(self.rank_column),
        );
        let place = |&query: &u64| {
            let before = last.filter(|last| last.0 == query).map_or(0, |last| last.1);
            last.insert((query, before + 1)).1
        };
        let places: Vec<_> = queries.values().iter().map(place).collect();
        let is_kept = |(row, &place): (usize, &u64)| {
            place
                <= if matched.is_valid(row) {
                    self.k as u64
                } else {
                    1
                }
        };
        let kept = BooleanArray::from(places.iter().enumerate().map(is_kept).collect::<Vec<_>>());
        let mut columns = batch.columns().to_vec();
        columns[self.rank_column] =
            Arc::new(UInt64Array::new(places.into(), matched.nulls().cloned()));
        Ok(filter_record_batch(
            &RecordBatch::try_new(batch.schema(), columns)?,
            &kept,
        )?)
    }
}

impl Portable for RankExec {
    type Spec = Ranking;

    fn spec(&self) -> Result<impl Serialize> {
        Ok(self.ranking)
    }

    fn from_spec(ranking: Ranking, inputs: Vec<Plan>) -> Result<Self> {
        let [input] = take_function_args(Self::static_name(), inputs)?;
        Ok(Self::new(input, ranking))
    }
}

impl DisplayAs for RankExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match (format, self.ranking.k) {
            (DisplayFormatType::TreeRender, _) => Ok(()),
            (_, usize::MAX) => f.write_str(self.name()),
            (_, k) => write!(f, "{}: k={k}", self.name()),
        }
    }
}

impl ExecutionPlan for RankExec {
    super::plain_operator_methods!();

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::from_spec(self.ranking, children)?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (ranking, mut last) = (self.ranking, None);
        let batches = self.input.execute(partition, context)?;
        let batches = batches.map(move |batch| ranking.apply(&batch?, &mut last));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}
