//! Distances in SQL: a scalar function for each metric, `to_vector` and `pairwise_distances`.

mod call;
mod function;
pub(crate) mod pairwise;
mod rewrite;
mod sort_keys;
mod to_vector;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{DocSection, ScalarUDF};

pub(crate) use call::DistanceCall;

use crate::planner;

const SECTION: DocSection = DocSection {
    include: true,
    label: "Distances",
    description: Some(
        "A vector is a list of numbers, of any layout. A distance is a `DOUBLE`, smaller is nearer, and it is NULL if \
         a vector is invalid. [Distances](distances.md) has the rules.",
    ),
};

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    let functions = function::DistanceFunction::all()
        .map(ScalarUDF::from)
        .chain([to_vector::ToVector::new().into()]);
    builder
        .scalar_functions()
        .get_or_insert_default()
        .extend(functions.map(Arc::new));
    builder
        .analyzer()
        .get_or_insert_default()
        .add_function_rewrite(Arc::new(rewrite::ChooseFunctions));
    builder
        .optimizer_rules()
        .get_or_insert_default()
        .push(Arc::new(sort_keys::ProjectSortKeys));
    planner::add_table_function(builder, pairwise::PairwiseDistances);
}

#[cfg(feature = "proto")]
pub(crate) fn codecs(registry: &mut crate::codec::Registry) {
    pairwise::codecs(registry);
    // By name alone, these would come back as ours.
    let stock = || {
        rewrite::TWINS
            .iter()
            .map(|[stock, _]| Arc::clone(stock))
            .collect()
    };
    registry.scalars("stock distances", stock);
}
