//! Nearest neighbours in SQL: `knn_join`, `ann_search`, and the rules that turn plain SQL into them.

pub(crate) mod ann_search;
pub(crate) mod exec;
pub(crate) mod knn_join;
mod operation;
pub(crate) mod options;
mod rewrite;
mod sides;

use datafusion::execution::SessionStateBuilder;

use crate::planner;

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    planner::add_table_function(builder, knn_join::KnnJoinFunction);
    planner::add_table_function(builder, ann_search::AnnSearchFunction);
    rewrite::register(builder);
}

#[cfg(feature = "proto")]
pub(crate) fn codecs(registry: &mut crate::codec::Registry) {
    registry.operation::<operation::KnnJoinOperation>();
    registry.plan::<exec::KnnJoinExec>();
}
