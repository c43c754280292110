//! Gradient-boosted trees: training as an aggregate, and prediction as a scalar function.

mod exec;
mod features;
mod models;
mod nodes;
mod predict;
mod train;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{AggregateUDF, DocSection, ScalarUDF};

use crate::planner;

const SECTION: DocSection = DocSection {
    include: true,
    label: "Boosted trees",
    description: Some(
        "[Boosted trees](boosting.md) describes the features, the options and the model's text.",
    ),
};

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    let train = |weighted| Arc::new(AggregateUDF::from(train::Train::new(weighted)));
    builder
        .aggregate_functions()
        .get_or_insert_default()
        .extend([false, true].map(train));
    let scalars: [ScalarUDF; _] = [
        predict::Predict::new(false).into(),
        predict::Predict::new(true).into(),
        nodes::ListNodes::new().into(),
    ];
    builder
        .scalar_functions()
        .get_or_insert_default()
        .extend(scalars.map(Arc::new));
    builder
        .optimizer_rules()
        .get_or_insert_default()
        .push(Arc::new(models::ShareModels));
    builder
        .physical_optimizer_rules()
        .get_or_insert_default()
        .push(Arc::new(exec::TrainOffTheWorkers));
    planner::add_table_function(builder, nodes::NodeTable);
}

#[cfg(feature = "proto")]
pub(crate) fn codecs(registry: &mut crate::codec::Registry) {
    registry.plan::<exec::TrainExec>();
    registry.aggregate::<train::Train>();
    registry.scalars("shared models", || {
        let remembering = |proba| {
            predict::Predict::new(proba)
                .with_memory()
                .map(ScalarUDF::from)
        };
        let all = [false, true].into_iter().filter_map(remembering);
        all.chain([models::seal_function()]).map(Arc::new).collect()
    });
}
