//! Turns the plain SQL forms of a neighbour join into searches.
//!
//! `ORDER BY distance LIMIT k` on one table needs no rule: DataFusion's top-k over our distance
//! functions reads each vector once and holds only k rows, which no search of a plain table can beat.

mod chain;
mod join;
mod lateral;
mod pairing;

use std::sync::Arc;

use datafusion::common::alias::AliasGenerator;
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
        Arc::new(Rule("cuda_lateral_neighbors", lateral::rewrite)),
    );
    // Other joins wait until the filters are in them.
    rules.push(Arc::new(Rule("cuda_join_neighbors", join::rewrite)));
}

/// A name, and a rewrite that gives `None` for a plan it does not recognise.
#[derive(Debug)]
struct Rule(
    &'static str,
    fn(&LogicalPlan, &AliasGenerator) -> Result<Option<LogicalPlan>>,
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
        Ok(match self.1(&plan, config.alias_generator())? {
            Some(search) if Settings::of(&config.options())?.rewrite => Transformed::yes(search),
            _ => Transformed::no(plan),
        })
    }
}
