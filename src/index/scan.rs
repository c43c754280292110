//! Reads the rows of a snapshot, in their order.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, UInt64Array};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::{TryStreamExt, stream};

use super::change::row_id;
use super::snapshot::{Contents, Snapshot};
use super::table::with_row_ids;
use crate::execution::task_of;
use crate::neighbors::options::show;

/// A partition has at least this many rows.
const PARTITION_ROWS: usize = 8192;

#[derive(Debug)]
pub(crate) struct IndexScanExec {
    pub snapshot: Arc<Snapshot>,
    /// The column after the index's last is the row's id, which means nothing to another process.
    pub columns: Vec<usize>,
    properties: Arc<PlanProperties>,
}

impl IndexScanExec {
    pub fn try_new(
        snapshot: Arc<Snapshot>,
        columns: Vec<usize>,
        most_partitions: usize,
    ) -> Result<Self> {
        let schema = with_row_ids(&snapshot.definition.schema).project(&columns)?;
        let rows: usize = snapshot.segment_rows().iter().sum();
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema)),
            Partitioning::UnknownPartitioning((rows / PARTITION_ROWS).min(most_partitions).max(1)),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Self {
            snapshot,
            columns,
            properties: Arc::new(properties),
        })
    }
}

impl DisplayAs for IndexScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let schema = self.schema();
        let names: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| &**field.name())
            .collect();
        let items = [
            format!("index={}", self.snapshot.definition.location),
            format!("version={}", self.snapshot.version),
            format!("projection=[{}]", names.join(", ")),
        ];
        show(self.name(), &items, format, f)
    }
}

impl ExecutionPlan for IndexScanExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let rows = self.snapshot.segment_rows().iter().sum();
        let rows = match args.partition() {
            Some(_) => Precision::Inexact(rows / self.properties.partitioning.partition_count()),
            None => Precision::Exact(rows),
        };
        Ok(Arc::new(
            Statistics::new_unknown(&self.schema()).with_num_rows(rows),
        ))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (snapshot, columns, schema) = (
            Arc::clone(&self.snapshot),
            self.columns.clone(),
            self.schema(),
        );
        let partitions = self.properties.partitioning.partition_count();
        let batches = async move {
            let contents = snapshot.contents_of(task_of(&context)).await?;
            Ok::<_, DataFusionError>(stream::iter(share(
                &contents, partition, partitions, columns, schema,
            )))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            stream::once(batches).try_flatten(),
        )))
    }
}

/// Each partition has a run of the batches, so that the partitions in turn give the rows in order.
fn share(
    contents: &Contents,
    partition: usize,
    partitions: usize,
    columns: Vec<usize>,
    schema: SchemaRef,
) -> impl Iterator<Item = Result<RecordBatch>> + use<> {
    let [start, end] =
        [partition, partition + 1].map(|n| n * contents.table.batches.len() / partitions);
    let batches = contents.members.iter().flat_map(|member| {
        let batches = member.batches();
        batches.map(|(batch, first, live)| (batch.clone(), row_id(&member.part, first), live))
    });
    let batches: Vec<_> = batches.take(end).skip(start).collect();
    batches.into_iter().map(move |(batch, first_id, live)| {
        let column = |&index: &usize| -> ArrayRef {
            match batch.columns().get(index) {
                Some(column) => Arc::clone(column),
                None => Arc::new(UInt64Array::from_iter_values(
                    first_id..first_id + batch.num_rows() as u64,
                )),
            }
        };
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let batch = RecordBatch::try_new_with_options(
            Arc::clone(&schema),
            columns.iter().map(column).collect(),
            &options,
        )?;
        Ok(match live {
            Some(live) => filter_record_batch(&batch, &live)?,
            None => batch,
        })
    })
}
