//! The process that runs other sessions' tasks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedConfig, DistributedExt, Worker, WorkerQueryContext};
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::channel::{self, Connections};
use super::envelope::EnvelopeCodec;

static TASKS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn tasks_received() -> u64 {
    TASKS.load(Relaxed)
}

/// Runs the tasks that arrive on `listener`, until the future is dropped.
///
/// Tasks use the functions, object stores, memory pool and GPU of `context`. Whoever can connect can
/// read and write whatever this process can.
pub async fn serve(context: &SessionContext, listener: TcpListener) -> Result<()> {
    let mut context = context.clone();
    crate::register(&mut context)?;
    let session = worker_session(context.state());
    let worker = Worker::from_session_builder(move |task| {
        std::future::ready(session(task).map(SessionStateBuilder::build))
    });
    Server::builder()
        .http2_keepalive_interval(Some(channel::PING_INTERVAL))
        .http2_keepalive_timeout(Some(channel::PING_TIMEOUT))
        .initial_stream_window_size(channel::STREAM_WINDOW)
        .initial_connection_window_size(channel::CONNECTION_WINDOW)
        .max_concurrent_streams(None)
        .add_service(worker.into_worker_server())
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await
        .map_err(|error| exec_datafusion_err!("the worker stopped: {error}"))
}

/// What [`serve`] does for each task, for an engine that sets up its own [`Worker`]. `host` must have
/// the extension. Add your own codecs to the builder, in the order in which the sending session added
/// them after [`use_workers`](super::use_workers).
pub fn worker_session(
    host: SessionState,
) -> impl Fn(WorkerQueryContext) -> Result<SessionStateBuilder> + Send + Sync + 'static {
    let connections = Connections::default();
    move |WorkerQueryContext {
              mut builder,
              headers,
          }| {
        TASKS.fetch_add(1, Relaxed);
        let options = builder.config().get_or_insert_default().options_mut();
        let distributed = DistributedConfig::from_config_options(options)?.clone();
        options.extensions = host.config_options().extensions.clone();
        channel::apply_settings(headers, options)?;
        if distributed.shuffle_batch_size > 0 {
            options.set(
                "datafusion.execution.batch_size",
                &distributed.shuffle_batch_size.to_string(),
            )?;
        }
        options.extensions.insert(distributed);
        Ok(builder
            .with_runtime_env(Arc::clone(host.runtime_env()))
            .with_scalar_functions(host.scalar_functions().values().cloned().collect())
            .with_higher_order_functions(host.higher_order_functions().values().cloned().collect())
            .with_aggregate_functions(host.aggregate_functions().values().cloned().collect())
            .with_window_functions(host.window_functions().values().cloned().collect())
            .with_distributed_user_codec(EnvelopeCodec)
            .with_distributed_channel_resolver(connections.clone()))
    }
}
