//! The library's gRPC client, with time limits, the session's settings, and errors that name the worker.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{config_datafusion_err, exec_datafusion_err};
use datafusion::config::{ConfigEntry, ConfigOptions};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest,
    GetWorkerInfoResponse, MaybeEncoded, ProducerHead, SetPlanRequest, WorkerChannel,
    WorkerToCoordinatorMsg,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tonic::codegen::http::HeaderMap;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::transport::Channel;
use url::Url;
use uuid::Uuid;

use super::envelope::Envelope;
use super::wire;
use crate::codec::bind_subqueries;
use crate::config::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A peer that does not answer a ping in time is taken for dead.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(50);
/// All tasks share a connection, so its window must outlast those of the streams that nobody is reading.
pub(super) const STREAM_WINDOW: u32 = 8 << 20;
pub(super) const CONNECTION_WINDOW: u32 = i32::MAX as u32;

const SETTINGS_HEADER: &str = "datafusion-cuda-settings-bin";

/// One connection for each worker. It is made on first use, and again after it breaks.
#[derive(Clone, Default)]
pub(super) struct Connections {
    channels: Arc<Mutex<HashMap<Url, Channel>>>,
    deliveries: Deliveries,
}

/// A worker waits only ten seconds for the plan of a task that it is asked to run, and a plan that holds
/// a table may take longer. So no task is started while a plan of its query is on its way.
#[derive(Clone, Default)]
struct Deliveries(Arc<Mutex<HashMap<Uuid, Arc<RwLock<()>>>>>);

impl Deliveries {
    /// Each plan holds this for reading until it has arrived.
    fn of(&self, query: Uuid) -> Arc<RwLock<()>> {
        let mut all = self.0.lock();
        all.retain(|_, lock| Arc::strong_count(lock) > 1);
        Arc::clone(all.entry(query).or_default())
    }
}

#[async_trait]
impl ChannelResolver for Connections {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let mut known = self.channels.lock();
        if !known.contains_key(url) {
            let channel = Channel::from_shared(url.to_string())
                .map_err(|error| config_datafusion_err!("'{url}' is not a worker's URL: {error}"))?
                .connect_timeout(CONNECT_TIMEOUT)
                .http2_keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PING_TIMEOUT)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .connect_lazy();
            known.insert(url.clone(), channel);
        }
        Ok(Box::new(Client {
            inner: create_worker_client(BoxCloneSyncChannel::new(known[url].clone())),
            name: name_of(url).into(),
            deliveries: self.deliveries.clone(),
        }))
    }
}

pub(super) fn name_of(url: &Url) -> &str {
    url.as_str().trim_end_matches('/')
}

struct Client {
    inner: Box<dyn WorkerChannel>,
    name: Arc<str>,
    deliveries: Deliveries,
}

impl Client {
    fn blame(&self) -> impl Fn(DataFusionError) -> DataFusionError + use<> {
        let name = Arc::clone(&self.name);
        move |error| match &error {
            DataFusionError::External(cause) if cause.is::<tonic::Status>() => {
                let causes =
                    std::iter::successors(Some(&**cause as &dyn std::error::Error), |cause| {
                        cause.source()
                    });
                let cause = causes.last().map(ToString::to_string).unwrap_or_default();
                exec_datafusion_err!("the worker at {name} cannot be reached: {cause}")
            }
            _ => error.context(format!("from the worker at {name}")),
        }
    }
}

#[async_trait]
impl WorkerChannel for Client {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        mut request: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let _delivery = self
            .deliveries
            .of(request.task_key.query_id)
            .read_owned()
            .await;
        // The query's other plans must count as on their way before this one takes up the thread.
        tokio::task::yield_now().await;
        if let MaybeEncoded::Decoded(plan) = &mut request.plan {
            *plan = Arc::new(Envelope::seal(plan, context.session_config())?);
        }
        let headers = with_settings(headers, context.session_config().options())?;
        let replies = self
            .inner
            .coordinator_channel(headers, request, messages, metrics, context)
            .await;
        Ok(replies.map_err(self.blame())?.map_err(self.blame()).boxed())
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        mut request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        drop(
            self.deliveries
                .of(request.task_key.query_id)
                .write_owned()
                .await,
        );
        if let ProducerHead::RepartitionExec {
            partitioning: MaybeEncoded::Decoded(Partitioning::Hash(keys, _)),
        } = &mut request.producer_head
        {
            *keys = keys.iter().map(bind_subqueries).collect::<Result<_>>()?;
        }
        let streams = self
            .inner
            .execute_task(headers, request, metrics, context)
            .await;
        let streams = streams.map_err(self.blame())?.into_iter();
        Ok(streams
            .map(|stream| {
                stream
                    .map_err(self.blame())
                    .map(|batch| wire::widen(batch?))
                    .boxed()
            })
            .collect())
    }

    async fn get_worker_info(
        &mut self,
        request: GetWorkerInfoRequest,
    ) -> Result<GetWorkerInfoResponse> {
        self.inner
            .get_worker_info(request)
            .await
            .map_err(self.blame())
    }
}

/// Adds our settings, and those of DataFusion's that bear on execution and are not at their defaults.
fn with_settings(headers: HeaderMap, options: &ConfigOptions) -> Result<HeaderMap> {
    let defaults = ConfigOptions::default().entries();
    let changed = |(entry, default): (ConfigEntry, ConfigEntry)| {
        let matters = ["datafusion.execution.", "datafusion.format."]
            .iter()
            .any(|prefix| entry.key.starts_with(prefix));
        Some(entry.key).zip(
            entry
                .value
                .filter(|value| matters && Some(value) != default.value.as_ref()),
        )
    };
    let mut settings = Settings::of(options)?.exported();
    settings.extend(
        options
            .entries()
            .into_iter()
            .zip(defaults)
            .filter_map(changed),
    );
    let bytes =
        serde_json::to_vec(&settings).map_err(|error| DataFusionError::External(error.into()))?;
    let mut metadata = MetadataMap::from_headers(headers);
    metadata.insert_bin(SETTINGS_HEADER, MetadataValue::from_bytes(&bytes));
    Ok(metadata.into_headers())
}

/// Applies what [`with_settings`] sent.
pub(super) fn apply_settings(headers: HeaderMap, options: &mut ConfigOptions) -> Result<()> {
    let metadata = MetadataMap::from_headers(headers);
    let bytes = metadata
        .get_bin(SETTINGS_HEADER)
        .and_then(|value| value.to_bytes().ok());
    let settings: Vec<(String, String)> = bytes
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .ok_or_else(|| {
            exec_datafusion_err!(
                "a task came without settings: set up its session with use_workers"
            )
        })?;
    settings
        .iter()
        .try_for_each(|(key, value)| options.set(key, value))
}
