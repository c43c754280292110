//! Runs queries on several processes, each with a GPU or a CPU of its own.
//!
//! [`datafusion_distributed`] cuts a plan into stages, runs each as tasks, and moves the rows. This
//! module shapes the extension's operators for that, and carries their settings.
//!
//! A worker runs any plan that it is sent, with no authentication or encryption. Listen only on a
//! network that you trust.

mod channel;
mod envelope;
mod join;
mod lossy;
mod number;
mod placement;
mod planner;
mod rank;
mod shape;
mod status;
mod watched;
mod wire;
mod worker;

use std::sync::Arc;

use datafusion::common::{config_datafusion_err, config_err};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedExt, SessionStateBuilderExt, WorkerResolver};
use url::Url;

pub(crate) use worker::tasks_received;
pub use worker::{serve, worker_session};

type Plan = Arc<dyn ExecutionPlan>;

/// Adds the extension to `context` if it lacks it, and spreads its queries over these workers.
///
/// Each is a URL such as `http://gpu1:7001`, or `gpu1:7001`, or a port on this host. None is contacted
/// until a query needs it. A second call replaces the list. As with [`register`](crate::register),
/// prepared statements are forgotten.
pub fn use_workers(
    context: &mut SessionContext,
    workers: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<()> {
    let urls = workers.into_iter().map(|worker| parse_url(worker.as_ref()));
    let mut urls = urls.collect::<Result<Vec<_>>>()?;
    match &urls[..] {
        [] => return config_err!("the list of workers is empty"),
        // A stage of one task would stay in this process.
        [only] => urls.push(only.clone()),
        _ => {}
    }
    crate::register(context)?;

    let shared = context.state_ref();
    let mut state = shared.write();
    let mut builder = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned());
    if !state.table_functions().contains_key(status::NAME) {
        builder = builder
            .with_distributed_planner()
            .with_query_planner(Arc::new(planner::Spreading(Arc::clone(
                state.query_planner(),
            ))))
            .with_distributed_user_codec(envelope::EnvelopeCodec)
            .with_distributed_channel_resolver(channel::Connections::default())
            .with_distributed_desired_task_count_handler(placement::task_count)
            .with_distributed_scale_up_leaf_node_handler(placement::split_memory)
            .with_distributed_route_tasks_handler(placement::route);
        // That turned subqueries into joins, which cannot tell that one gave too many rows.
        let options = builder.config().get_or_insert_default().options_mut();
        options.optimizer = state.config_options().optimizer.clone();
        status::register(&mut builder);
    }
    *state = builder
        .with_distributed_worker_resolver(Workers(urls))
        .build();
    Ok(())
}

fn parse_url(worker: &str) -> Result<Url> {
    let text = match worker.trim() {
        port if port.parse::<u16>().is_ok() => format!("http://127.0.0.1:{port}"),
        url if url.contains("://") => url.to_owned(),
        address => format!("http://{address}"),
    };
    let url = Url::parse(&text).ok().filter(|url| url.scheme() == "http");
    url.ok_or_else(|| {
        config_datafusion_err!("'{worker}' is not a worker's URL, such as http://gpu1:7001")
    })
}

struct Workers(Vec<Url>);

impl WorkerResolver for Workers {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

pub(crate) fn codecs(registry: &mut crate::codec::Registry) {
    registry.plan::<number::NumberExec>();
    registry.plan::<rank::RankExec>();
}

/// The methods of an operator whose `properties` are a field, and which holds no expressions.
macro_rules! plain_operator_methods {
    () => {
        fn name(&self) -> &str {
            Self::static_name()
        }

        fn properties(&self) -> &Arc<PlanProperties> {
            &self.properties
        }

        fn apply_expressions(
            &self,
            _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
        ) -> Result<TreeNodeRecursion> {
            Ok(TreeNodeRecursion::Continue)
        }
    };
}
use plain_operator_methods;
