//! `cuda_workers()`: the rows of `cuda_status()` on each worker.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion_distributed::{
    ExecuteTaskRequest, MaybeEncoded, ProducerHead, SetPlanRequest, TaskKey,
    get_distributed_channel_resolver, get_distributed_worker_resolver,
};
use futures::{StreamExt, TryStreamExt, stream};
use url::Url;
use uuid::Uuid;

use super::channel::name_of;
use crate::status::StatusExec;

pub(super) const NAME: &str = "cuda_workers";

pub(super) fn register(builder: &mut SessionStateBuilder) {
    let function = TableFunction::new(NAME.to_owned(), Arc::new(CudaWorkers));
    let functions = builder.table_functions().get_or_insert_default();
    functions.insert(NAME.to_owned(), Arc::new(function));
}

#[derive(Debug)]
struct CudaWorkers;

impl TableFunctionImpl for CudaWorkers {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        if !args.exprs().is_empty() {
            return plan_err!("{NAME} takes no arguments");
        }
        let fields =
            ["worker", "name", "value"].map(|name| Field::new(name, DataType::Utf8, false));
        let schema = Arc::new(Schema::new(fields.to_vec()));
        let mut urls = get_distributed_worker_resolver(args.session().config())?.get_urls()?;
        urls.dedup();
        let rows = Arc::new(Statuses {
            schema: Arc::clone(&schema),
            urls,
        });
        Ok(Arc::new(StreamingTable::try_new(schema, vec![rows])?))
    }
}

#[derive(Debug)]
struct Statuses {
    schema: SchemaRef,
    urls: Vec<Url>,
}

impl PartitionStream for Statuses {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = Arc::clone(&self.schema);
        let ask = move |url| ask(url, Arc::clone(&schema), Arc::clone(&context));
        let answers = stream::iter(self.urls.clone())
            .map(ask)
            .buffered(self.urls.len());
        let batches = answers
            .map_ok(|batches| stream::iter(batches).map(Ok))
            .try_flatten();
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.schema),
            batches,
        ))
    }
}

/// Runs `cuda_status()` as a task on one worker.
async fn ask(url: Url, schema: SchemaRef, context: Arc<TaskContext>) -> Result<Vec<RecordBatch>> {
    let mut client = get_distributed_channel_resolver(&context)
        .get_worker_client_for_url(&url)
        .await?;
    let task_key = TaskKey {
        query_id: Uuid::new_v4(),
        stage_id: 1,
        task_number: 0,
    };
    let plan = SetPlanRequest {
        task_key,
        task_count: 1,
        plan: MaybeEncoded::Decoded(Arc::new(StatusExec::try_new(vec![0, 1])?)),
        work_unit_feed_declarations: Vec::new(),
        target_worker_url: url.clone(),
        query_start_time_ns: 0,
    };
    // The worker keeps the task until this is dropped.
    let (_wanted, messages) = futures::channel::mpsc::unbounded();
    let _replies = client
        .coordinator_channel(
            Default::default(),
            plan,
            messages.boxed(),
            Default::default(),
            &context,
        )
        .await?;
    let request = ExecuteTaskRequest {
        task_key,
        target_partition_start: 0,
        target_partition_end: 1,
        producer_head: ProducerHead::None,
    };
    let streams = client
        .execute_task(Default::default(), request, Default::default(), &context)
        .await?;
    let label = |batch: Result<RecordBatch>| {
        let (_, mut columns, rows) = batch?.into_parts();
        columns.insert(0, Arc::new(StringArray::from(vec![name_of(&url); rows])));
        Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
    };
    stream::select_all(streams).map(label).try_collect().await
}
