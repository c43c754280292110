//! The three ways to register, and what they leave alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::catalog::Session;
use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{AnalyzerRule, OptimizerConfig, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{CudaOptions, Placement, SessionStateBuilderExt, register, session_context};

use crate::suite::{Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.test("session::new_context", new_context);
    suite.test(
        "session::builder_keeps_the_engine",
        builder_keeps_the_engine,
    );
    suite.test(
        "session::register_keeps_the_engine",
        register_keeps_the_engine,
    );
    suite.test(
        "session::register_keeps_tables_and_clones",
        register_keeps_tables_and_clones,
    );
    suite.test(
        "session::registering_twice_adds_nothing",
        registering_twice_adds_nothing,
    );
    suite.test("session::registering_is_quick", registering_is_quick);
    suite.test("session::options_from_rust", options_from_rust);
}

async fn value(context: &SessionContext, sql: &str) -> Result<String> {
    Ok(array_value_to_string(
        query(context, sql).await?.column(0),
        0,
    )?)
}

async fn assert_extended(context: &SessionContext) -> Result {
    query(context, "SET cuda.device = 'cpu'").await?;
    let sql = "SELECT count(*) FROM cuda_status() WHERE name = 'launches'";
    assert_eq!(value(context, sql).await?, "1");
    assert_eq!(value(context, "SELECT upper('stock')").await?, "STOCK");
    Ok(())
}

async fn new_context() -> Result {
    assert_extended(&session_context()).await
}

/// An engine's own planner, or one of its rules, which counts its calls.
#[derive(Debug, Default)]
struct Hook(AtomicUsize);

#[async_trait]
impl QueryPlanner for Hook {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Relaxed);
        DefaultPhysicalPlanner::default()
            .create_physical_plan(plan, session)
            .await
    }
}

impl AnalyzerRule for Hook {
    fn name(&self) -> &str {
        "hook"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> DataFusionResult<LogicalPlan> {
        self.0.fetch_add(1, Relaxed);
        Ok(plan)
    }
}

impl OptimizerRule for Hook {
    fn name(&self) -> &str {
        "hook"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> DataFusionResult<Transformed<LogicalPlan>> {
        self.0.fetch_add(1, Relaxed);
        Ok(Transformed::no(plan))
    }
}

impl PhysicalOptimizerRule for Hook {
    fn name(&self) -> &str {
        "hook"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Relaxed);
        Ok(plan)
    }
}

#[derive(Default)]
struct Engine([Arc<Hook>; 4]);

impl Engine {
    fn builder(&self) -> SessionStateBuilder {
        let [planner, analyzer, optimizer, physical] = self.0.clone();
        SessionStateBuilder::new()
            .with_config(SessionConfig::new().with_batch_size(77))
            .with_default_features()
            .with_query_planner(planner)
            .with_analyzer_rule(analyzer)
            .with_optimizer_rule(optimizer)
            .with_physical_optimizer_rule(physical)
    }

    async fn assert_kept(&self, context: &SessionContext) -> Result {
        assert_extended(context).await?;
        assert!(
            self.0.iter().all(|hook| hook.0.load(Relaxed) > 0),
            "calls: {:?}",
            self.0
        );
        assert_eq!(context.copied_config().batch_size(), 77);
        Ok(())
    }
}

async fn builder_keeps_the_engine() -> Result {
    let engine = Engine::default();
    engine
        .assert_kept(&engine.builder().with_cuda().build().into())
        .await
}

async fn register_keeps_the_engine() -> Result {
    let engine = Engine::default();
    let mut context = engine.builder().build().into();
    register(&mut context)?;
    engine.assert_kept(&context).await
}

async fn register_keeps_tables_and_clones() -> Result {
    let mut context = SessionContext::new();
    let clone = context.clone();
    query(&context, "CREATE TABLE t AS VALUES (42)").await?;
    register(&mut context)?;
    assert_eq!(value(&context, "SELECT * FROM t").await?, "42");
    assert_eq!(context.state().session_id(), clone.session_id());
    assert_extended(&clone).await
}

async fn registering_twice_adds_nothing() -> Result {
    let size = |context: &SessionContext| {
        let state = context.state();
        [
            state.analyzer().rules.len(),
            state.optimizers().len(),
            state.physical_optimizers().len(),
            state.relation_planners().len(),
        ]
    };
    let mut context = session_context();
    let once = size(&context);
    query(&context, "SET cuda.memory_limit = '3M'").await?;
    register(&mut context)?;
    let rebuilt = context.into_state_builder().with_cuda().build().into();
    assert_eq!(size(&rebuilt), once);
    assert_eq!(options(&rebuilt).memory_limit(), Some(3 << 20));
    Ok(())
}

/// The fastest of several tries counts, as other tests compete for the processor.
async fn registering_is_quick() -> Result {
    let mut fastest = Duration::MAX;
    for _ in 0..20 {
        let mut context = SessionContext::new();
        let started = Instant::now();
        register(&mut context)?;
        fastest = fastest.min(started.elapsed());
    }
    assert!(
        fastest < Duration::from_millis(5),
        "registering took {fastest:?}"
    );
    Ok(())
}

fn options(context: &SessionContext) -> CudaOptions {
    let config = context.copied_config();
    config
        .options()
        .extensions
        .get::<CudaOptions>()
        .unwrap()
        .clone()
}

async fn options_from_rust() -> Result {
    let given = CudaOptions::default()
        .with_device(Placement::Cpu)
        .with_memory_limit(Some(1 << 30))
        .with_rewrite(false);
    let config = SessionConfig::new().with_option_extension(given);
    let [mut first, mut second] = [config.clone(), config].map(SessionContext::new_with_config);
    register(&mut first)?;
    register(&mut second)?;
    query(&first, "SET cuda.memory_limit = 'auto'").await?;
    assert_eq!(options(&first).memory_limit(), None);
    let kept = options(&second);
    let values = (kept.device(), kept.memory_limit(), kept.rewrite());
    assert_eq!(values, (Placement::Cpu, Some(1 << 30), false));
    Ok(())
}
