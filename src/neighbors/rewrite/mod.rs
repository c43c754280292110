//! Turns the plain SQL forms of a neighbour search into searches.

mod chain;
mod join;
mod lateral;
mod lateral_search;
mod pairing;
mod top_k;

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::decorrelate_lateral_join::DecorrelateLateralJoin;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::config::Settings;

pub(super) fn register(builder: &mut SessionStateBuilder) {
    let rules = &mut builder.optimizer().get_or_insert_default().rules;
    // A lateral subquery is taken whole, before DataFusion moves its filters and columns.
    let decorrelation = rules
        .iter()
        .position(|rule| rule.name() == DecorrelateLateralJoin::new().name());
    rules.insert(
        decorrelation.unwrap_or(0),
        Arc::new(Rule("cuda_lateral_neighbors", lateral)),
    );
    // Other joins wait until the filters are in them.
    rules.push(Arc::new(Rule("cuda_join_neighbors", nearest)));
}

/// A lateral `ann_search` has no other way to run, so `cuda.rewrite` does not apply to it.
fn lateral(plan: &LogicalPlan, config: &dyn OptimizerConfig) -> Result<Option<LogicalPlan>> {
    match lateral_search::rewrite(plan, config.alias_generator())? {
        None => if_allowed(lateral::rewrite(plan, config.alias_generator()), config),
        search => Ok(search),
    }
}

fn nearest(plan: &LogicalPlan, config: &dyn OptimizerConfig) -> Result<Option<LogicalPlan>> {
    let search = match top_k::rewrite(plan, config.alias_generator()) {
        Ok(None) => join::rewrite(plan, config.alias_generator()),
        search => search,
    };
    if_allowed(search, config)
}

/// Most nodes are no search, and for those the settings are not read.
fn if_allowed(
    search: Result<Option<LogicalPlan>>,
    config: &dyn OptimizerConfig,
) -> Result<Option<LogicalPlan>> {
    match matches!(search, Ok(None)) || Settings::of(&config.options())?.rewrite {
        true => search,
        false => Ok(None),
    }
}

/// A name, and a rewrite that gives `None` for a plan it does not recognise.
#[derive(Debug)]
struct Rule(
    &'static str,
    fn(&LogicalPlan, &dyn OptimizerConfig) -> Result<Option<LogicalPlan>>,
);

impl OptimizerRule for Rule {
    fn name(&self) -> &str {
        self.0
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        Ok(self.1(&plan, config)?.map_or(Transformed::no(plan), Transformed::yes))
    }
}
