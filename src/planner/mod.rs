//! Table functions that take relations and named options, and the plan nodes behind them.
//!
//! A [`TableFunction`] turns a [`Call`] into a logical plan, which usually ends in a [`node`]. The
//! node's [`Operation`] becomes an execution plan once its [`Options`] have their values.

mod call;
pub(crate) mod catalog;
mod node;
mod options;
mod physical;

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::sqlparser::ast::{ObjectName, TableFactor, TableFunctionArgs};

pub(crate) use call::{Argument, Call};
pub(crate) use node::{Node, Operation, Planned, node};
pub(crate) use options::Options;

/// A function in `FROM` whose arguments may be relations.
pub(crate) trait TableFunction: Debug + Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// The arguments that every call has, in order.
    fn parameters(&self) -> &'static [&'static str];

    /// The arguments that may follow, by name or in this order.
    fn options(&self) -> &'static [&'static str];

    /// The type of a `$parameter` given as `option`. `PREPARE` must know every parameter's, or none.
    fn option_type(&self, option: &str) -> DataType {
        match option {
            "metric" | "algorithm" | "precision" => DataType::Utf8,
            "k" => DataType::Int64,
            "keep_unmatched" | "include_self" => DataType::Boolean,
            _ => DataType::Float64,
        }
    }

    fn plan(&self, call: &mut Call<'_>) -> Result<LogicalPlan>;
}

/// Wraps the session's query planner, so that it can plan every [`node`].
pub(crate) fn register(builder: &mut SessionStateBuilder) {
    catalog::register(builder);
    physical::register(builder);
    let rules = builder.optimizer_rules().get_or_insert_default();
    rules.push(Arc::new(node::RaiseFilters));
}

pub(crate) fn add_table_function(builder: &mut SessionStateBuilder, function: impl TableFunction) {
    let planner = Arc::new(FunctionPlanner(Box::new(function)));
    builder
        .relation_planners()
        .get_or_insert_default()
        .push(planner);
}

#[derive(Debug)]
struct FunctionPlanner(Box<dyn TableFunction>);

impl RelationPlanner for FunctionPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let is_ours = |name: &ObjectName| match &name.0[..] {
            [part] => part
                .as_ident()
                .is_some_and(|name| name.value.eq_ignore_ascii_case(self.0.name())),
            _ => false,
        };
        match relation {
            TableFactor::Table {
                name,
                alias,
                args: Some(TableFunctionArgs { args, .. }),
                ..
            }
            | TableFactor::Function {
                name, alias, args, ..
            } if is_ours(&name) => {
                let plan = self.0.plan(&mut Call::bind(&*self.0, args, context)?)?;
                Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(
                    plan, alias,
                ))))
            }
            other => Ok(RelationPlanning::Original(Box::new(other))),
        }
    }
}
