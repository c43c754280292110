//! Numbers the rows of one partition, so that the numbers rise from each task to the next.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::StreamExt;

use super::Plan;
use crate::codec::Portable;
use crate::execution::task_of;

/// The bits of a number below its task's.
const ROW_BITS: u32 = 48;

#[derive(Debug)]
pub(super) struct NumberExec {
    input: Plan,
    /// Where the numbers go among the input's columns.
    place: usize,
    properties: Arc<PlanProperties>,
}

impl NumberExec {
    pub fn new(input: Plan, place: usize) -> Self {
        let mut fields = input.schema().fields().to_vec();
        let field = Field::new(format!("__number_{place}"), DataType::UInt64, false);
        fields.insert(place, Arc::new(field));
        let schema = Schema::new_with_metadata(fields, input.schema().metadata().clone());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema)),
            Partitioning::UnknownPartitioning(1),
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Self {
            input,
            place,
            properties: Arc::new(properties),
        }
    }
}

impl Portable for NumberExec {
    type Spec = usize;

    fn spec(&self) -> Result<impl serde::Serialize> {
        Ok(self.place)
    }

    fn from_spec(place: usize, inputs: Vec<Plan>) -> Result<Self> {
        let [input] = take_function_args(Self::static_name(), inputs)?;
        Ok(Self::new(input, place))
    }
}

impl DisplayAs for NumberExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for NumberExec {
    super::plain_operator_methods!();

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::from_spec(self.place, children)?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (schema, place) = (self.schema(), self.place);
        let mut next = (task_of(&context).index as u64) << ROW_BITS;
        let number = move |batch: Result<RecordBatch>| {
            let (_, mut columns, rows) = batch?.into_parts();
            columns.insert(
                place,
                Arc::new(UInt64Array::from_iter_values(next..next + rows as u64)),
            );
            next += rows as u64;
            Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
        };
        let batches = self.input.execute(partition, context)?.map(number);
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}
