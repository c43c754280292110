//! Computes a distance in `ORDER BY` once, in a projection below the sort.
//!
//! DataFusion's top-k evaluates each key twice for every row, once to sort and once to filter, and
//! carries the vectors along. Given a column, it does neither.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, Sort, ident};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::DistanceCall;
use crate::config::Settings;

#[derive(Debug)]
pub(super) struct ProjectSortKeys;

impl OptimizerRule for ProjectSortKeys {
    fn name(&self) -> &str {
        "cuda_project_distance_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        match plan {
            LogicalPlan::Sort(sort)
                if sort.expr.iter().any(|key| is_costly(&key.expr))
                    && Settings::of(&config.options())?.rewrite =>
            {
                project(sort, config).map(Transformed::yes)
            }
            other => Ok(Transformed::no(other)),
        }
    }
}

/// A key that names an outer column is left for the rule that turns it into a join.
fn is_costly(key: &Expr) -> bool {
    !key.contains_outer()
        && key
            .exists(|expr| Ok(DistanceCall::of(expr).is_some()))
            .unwrap_or(false)
}

fn project(mut sort: Sort, config: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let columns: Vec<_> = sort
        .input
        .schema()
        .columns()
        .into_iter()
        .map(Expr::Column)
        .collect();
    let mut with_keys = columns.clone();
    for key in sort.expr.iter_mut().filter(|key| is_costly(&key.expr)) {
        let name = config.alias_generator().next("__sort_key");
        with_keys.push(
            std::mem::replace(&mut key.expr, ident(&name))
                .unalias()
                .alias(name),
        );
    }
    sort.input = Arc::new(LogicalPlan::Projection(Projection::try_new(
        with_keys, sort.input,
    )?));
    Projection::try_new(columns, Arc::new(LogicalPlan::Sort(sort))).map(LogicalPlan::Projection)
}
