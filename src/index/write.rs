//! The operator that changes an index, once it has read all of its input.

use std::fmt;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::cast::as_uint64_array;
use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties, execute_stream_partitioned,
};
use futures::stream;

use super::change::{Change, Kind};
use super::current::Index;
use super::factory::FORMAT;
use crate::config::Settings;
use crate::metrics::publish_stats;
use crate::neighbors::options::show;
use crate::table::collect;

pub(super) static COUNT: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![Field::new(
        "count",
        DataType::UInt64,
        false,
    )]))
});

/// Its input has the rows to add, unless it deletes; and then, if it deletes or updates, the ids of those to remove.
#[derive(Debug, Clone)]
pub(crate) struct IndexWriteExec {
    input: Arc<dyn ExecutionPlan>,
    index: Arc<Index>,
    kind: Kind,
    settings: Settings,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl IndexWriteExec {
    pub(super) fn plan(
        input: Arc<dyn ExecutionPlan>,
        index: &Arc<Index>,
        kind: Kind,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&COUNT)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Ok(Arc::new(Self {
            input,
            index: Arc::clone(index),
            kind,
            settings: Settings::of(session.config_options())?,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }
}

impl Change {
    /// Reads a plan whose columns are those of [`IndexWriteExec`]'s input. The rows are charged to the memory pool
    /// until the reservation is dropped; after that they are a table's.
    pub async fn read(
        kind: Kind,
        input: Arc<dyn ExecutionPlan>,
        schema: &SchemaRef,
        context: Arc<TaskContext>,
    ) -> Result<(Self, MemoryReservation)> {
        if input.boundedness().is_unbounded() {
            return plan_err!("{FORMAT} commits when its input ends, and this one never does");
        }
        let reservation =
            MemoryConsumer::new(IndexWriteExec::static_name()).register(context.memory_pool());
        let batches = collect(
            execute_stream_partitioned(input, context)?,
            &reservation,
            Ok,
        )
        .await?;
        let (mut removed, mut added) = (Vec::new(), Vec::new());
        for batch in batches {
            if let (Kind::Delete | Kind::Update, Some(ids)) = (kind, batch.columns().last()) {
                removed.extend_from_slice(as_uint64_array(ids)?.values());
            }
            if kind != Kind::Delete {
                added.push(conform(&batch, schema)?);
            }
        }
        removed.sort_unstable();
        Ok((
            Self {
                kind,
                removed,
                added,
            },
            reservation,
        ))
    }
}

/// The columns have their types, but have not been cast to the very names of their nested fields. This also refuses NULL in a column that takes none.
fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let strict = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let cast = |(column, field): (&ArrayRef, &FieldRef)| {
        cast_with_options(column, field.data_type(), &strict)
    };
    let columns = batch
        .columns()
        .iter()
        .zip(schema.fields())
        .map(cast)
        .collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(Arc::clone(schema), columns)?)
}

impl DisplayAs for IndexWriteExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let change = match self.kind {
            Kind::Insert => "insert",
            Kind::Overwrite(_) => "overwrite",
            Kind::Delete => "delete",
            Kind::Update => "update",
        };
        let items = [
            format!("index={}", self.index.definition.location),
            format!("change={change}"),
        ];
        show(self.name(), &items, format, f)
    }
}

impl ExecutionPlan for IndexWriteExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    /// Rows are stored in the order in which they come, so a sort below is not for nothing.
    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(Self {
            input,
            metrics: ExecutionPlanMetricsSet::new(),
            ..Self::clone(&self)
        }))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (
            Self {
                input, index, kind, ..
            },
            job,
        ) = (self.clone(), self.settings.job());
        publish_stats(&job, &self.metrics);
        let count = async move {
            let (change, _reservation) =
                Change::read(kind, input, &index.definition.schema, context).await?;
            let count = UInt64Array::from(vec![index.commit(&job, change).await? as u64]);
            Ok(RecordBatch::try_new(
                Arc::clone(&COUNT),
                vec![Arc::new(count)],
            )?)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            stream::once(count),
        )))
    }
}
