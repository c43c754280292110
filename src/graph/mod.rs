//! Neighbour graphs in SQL: `knn_graph` and `near_duplicates`.

pub(crate) mod exec;
pub(crate) mod functions;
mod nodes;
mod operation;
mod output;

use datafusion::execution::SessionStateBuilder;

use crate::planner;
use functions::Function;

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    planner::add_table_function(builder, Function::KnnGraph);
    planner::add_table_function(builder, Function::NearDuplicates);
}

#[cfg(feature = "proto")]
pub(crate) fn codecs(registry: &mut crate::codec::Registry) {
    registry.operation::<operation::GraphOperation>();
    registry.plan::<exec::GraphExec>();
}
