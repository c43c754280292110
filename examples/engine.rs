//! An engine with its own query planner, catalog and memory pool, and the extension added to it.
//!
//! Run it with `cargo run --release --example engine`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{FixedSizeListArray, Float64Array, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::Float32Type;
use datafusion::catalog::{
    CatalogProvider, MemTable, MemoryCatalogProvider, SchemaProvider, Session, TableProvider,
};
use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::CrossJoinExec;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext, col, lit};
use datafusion_cuda::expr_fn::approx_percentile;
use datafusion_cuda::{DataFrameExt, NeighborOptions, SessionStateBuilderExt};

/// The engine's planner, which refuses cross joins.
#[derive(Debug)]
struct Planner;

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let planner = DefaultPhysicalPlanner::default();
        let plan = planner.create_physical_plan(plan, session).await?;
        if plan.exists(|node| Ok(node.is::<CrossJoinExec>()))? {
            return plan_err!("this engine runs no cross joins");
        }
        Ok(plan)
    }
}

/// The engine's tables, which are made when they are asked for: `sensors_1000` has 1,000 rows.
#[derive(Debug)]
struct Sensors;

fn rows_of(table: &str) -> Option<i64> {
    table.strip_prefix("sensors_")?.parse().ok()
}

#[async_trait]
impl SchemaProvider for Sensors {
    fn table_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn table_exist(&self, name: &str) -> bool {
        rows_of(name).is_some()
    }

    /// Sensors stand in a line, one unit apart.
    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let Some(ids) = rows_of(name).map(|rows| 0..rows) else {
            return Ok(None);
        };
        let readings = Float64Array::from_iter_values(ids.clone().map(|id| (id % 101) as f64));
        let places = ids.clone().map(|id| Some([Some(id as f32), Some(0.0)]));
        let places = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(places, 2);
        let batch = RecordBatch::try_from_iter([
            ("id", Arc::new(Int64Array::from_iter_values(ids)) as _),
            ("reading", Arc::new(readings) as _),
            ("place", Arc::new(places) as _),
        ])?;
        Ok(Some(Arc::new(MemTable::try_new(
            batch.schema(),
            vec![vec![batch]],
        )?)))
    }
}

/// The extension's operators charge their host memory to `pool`, as DataFusion's do.
pub fn engine(pool: Arc<dyn MemoryPool>) -> Result<SessionContext> {
    let config = SessionConfig::new().with_default_catalog_and_schema("plant", "live");
    let context: SessionContext = SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(
            RuntimeEnvBuilder::new()
                .with_memory_pool(pool)
                .build_arc()?,
        )
        .with_default_features()
        .with_query_planner(Arc::new(Planner))
        .with_cuda()
        .build()
        .into();
    let catalog = MemoryCatalogProvider::new();
    catalog.register_schema("live", Arc::new(Sensors))?;
    context.register_catalog("plant", Arc::new(catalog));
    Ok(context)
}

/// For each of three sensors, the median reading of the five that are nearest to it.
pub async fn local_medians(context: &SessionContext) -> Result<DataFrame> {
    let (some, all) = (
        context.table("sensors_3").await?,
        context.table("sensors_100000").await?,
    );
    let nearest = NeighborOptions::new().with_k(5).with_id(col("id"));
    let median = approx_percentile(col("match_reading"), lit(0.5), None).alias("median");
    some.knn_join(col("place"), all, col("place"), nearest)?
        .aggregate(vec![col("query_id")], vec![median])?
        .sort_by(vec![col("query_id")])
}

#[tokio::main]
pub async fn main() -> Result<()> {
    let context = engine(Arc::new(GreedyMemoryPool::new(256 << 20)))?;
    local_medians(&context).await?.show().await?;
    let graph = "SELECT * FROM knn_graph(sensors_4, place, id, k => 1) ORDER BY src";
    context.sql(graph).await?.show().await
}
