//! Plans our nodes in a session that has room for one query planner only.
//!
//! DataFusion's own planner takes an extension. Any other cannot be extended from outside, so it is
//! given a plan in which each node has become the scan of a table, and that table plans the node.

use std::any::{Any, TypeId};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::TableReference;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType, UserDefinedLogicalNode};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};

use super::node::Node;
use crate::percentile::within_pool;

type SharedPlanner = Arc<dyn QueryPlanner + Send + Sync>;

pub(super) fn register(builder: &mut SessionStateBuilder) {
    // DataFusion does not export the type of its planner.
    static STOCK: LazyLock<TypeId> =
        LazyLock::new(|| type_of(SessionStateBuilder::new().build().query_planner()));
    let slot = builder.query_planner();
    *slot = Some(
        match slot.take().filter(|planner| type_of(planner) != *STOCK) {
            Some(planner) => Arc::new(Wrapper(planner)),
            None => Arc::new(Extended),
        },
    );
}

fn type_of(planner: &SharedPlanner) -> TypeId {
    (&**planner as &dyn Any).type_id()
}

/// DataFusion's planner, with our nodes added.
#[derive(Debug)]
struct Extended;

#[async_trait]
impl QueryPlanner for Extended {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(Self)]);
        let plan = within_pool(plan, &*session.runtime_env().memory_pool)?;
        planner.create_physical_plan(&plan, session).await
    }
}

#[async_trait]
impl ExtensionPlanner for Extended {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        session: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let node = node.as_any().downcast_ref::<Node>();
        node.map(|node| node.execution_plan(inputs.to_vec(), session))
            .transpose()
    }
}

/// An engine's own planner, which still plans everything but our nodes.
#[derive(Clone, Debug)]
struct Wrapper(SharedPlanner);

#[async_trait]
impl QueryPlanner for Wrapper {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = within_pool(plan, &*session.runtime_env().memory_pool)?.into_owned();
        let lowered = plan.transform_down_with_subqueries(|plan| {
            let Some(node) = Node::of(&plan) else {
                return Ok(Transformed::no(plan));
            };
            Ok(Transformed::yes(LogicalPlan::TableScan(TableScan {
                table_name: TableReference::bare(node.name()),
                source: provider_as_source(Arc::new(NodeTable {
                    node: node.clone(),
                    planner: self.clone(),
                })),
                projection: None,
                projected_schema: Arc::clone(&node.schema),
                filters: Vec::new(),
                fetch: None,
                statistics_requests: Default::default(),
            })))
        })?;
        self.0.create_physical_plan(&lowered.data, session).await
    }
}

#[derive(Debug)]
struct NodeTable {
    node: Node,
    planner: Wrapper,
}

#[async_trait]
impl TableProvider for NodeTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.node.schema.inner())
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // The physical rules will run on the whole plan, and should not see the inputs twice.
        let without_rules = session
            .as_any()
            .downcast_ref::<SessionState>()
            .map(|state| {
                SessionStateBuilder::new_from_existing(state.clone())
                    .with_session_id(state.session_id().to_owned())
                    .with_physical_optimizer_rules(Vec::new())
                    .build()
            });
        let input_session = without_rules.as_ref().map_or(session, |state| state);
        let mut inputs = Vec::new();
        for input in &self.node.inputs {
            inputs.push(
                self.planner
                    .create_physical_plan(input, input_session)
                    .await?,
            );
        }
        self.node.execution_plan(inputs, session)
    }
}
