//! Which side of a join on a radius is held in memory. Such a join gives the same pairs either way round,
//! and DataFusion's own holds the smaller side.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::catalog::Session;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::exec::{Base, KnnJoinExec, Spec};

/// Holding the larger side is quicker, so it is held up to this size, or a quarter of the memory pool.
const MOST_HELD_BYTES: usize = 4 << 30;
/// Statistics seldom know the size of a list, so each row is taken to have this.
const ROW_BYTES: usize = 1 << 10;
/// A text file has no count of rows, and may take this many times its size.
const EXPANSION: usize = 4;

type Plan = Arc<dyn ExecutionPlan>;

pub(super) fn pays_to_swap(
    spec: &Spec,
    queries: &Plan,
    base: &Plan,
    session: &dyn Session,
) -> bool {
    let is_symmetric = spec.search.k == usize::MAX
        && spec.search.radius < f64::INFINITY
        && spec.search.metric.is_symmetric()
        && spec.ties.is_empty()
        && spec.radius_column.is_none()
        && !spec.keep_unmatched;
    if !is_symmetric || queries.boundedness().is_unbounded() {
        return false;
    }
    let room = match session.runtime_env().memory_pool.memory_limit() {
        MemoryLimit::Finite(limit) => MOST_HELD_BYTES.min(limit / 4),
        _ => MOST_HELD_BYTES,
    };
    match (bytes_of(queries), bytes_of(base)) {
        (_, Some(base)) if base <= room => false,
        (Some(queries), Some(base)) => queries < base,
        (Some(queries), None) => queries <= room,
        (None, _) => false,
    }
}

/// Roughly what holding the plan's rows would take.
fn bytes_of(plan: &Plan) -> Option<usize> {
    let statistics = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new());
    if let Some(rows) = statistics.ok()?.num_rows.get_value() {
        return Some(rows.saturating_mul(ROW_BYTES));
    }
    if let [input] = plan.children()[..] {
        return bytes_of(input);
    }
    let scan = plan.downcast_ref::<DataSourceExec>()?.data_source();
    let groups = &scan.downcast_ref::<FileScanConfig>()?.file_groups;
    let files = groups.iter().flat_map(|group| group.files());
    Some(
        files
            .map(|file| file.effective_size() as usize * EXPANSION)
            .sum(),
    )
}

/// The join that holds the `queries` and streams the `base`, with its columns in their first order.
pub(super) fn swapped(mut spec: Spec, queries: Plan, base: Plan) -> Result<Plan> {
    let [left, right] = spec.widths;
    let order = |first: usize| {
        (first..left + right)
            .chain(0..first)
            .chain(left + right..left + right + 2)
    };
    let places = Vec::from_iter(order(right));
    spec.schema = Arc::new(spec.schema.project(&Vec::from_iter(order(left)))?);
    spec.widths = [right, left];
    for column in spec
        .condition
        .iter_mut()
        .flat_map(|condition| &mut condition.columns)
    {
        *column = places[*column];
    }
    let columns = physical_columns(&spec.schema, places);
    let join = KnnJoinExec::new(base, Base::Plan(queries), Arc::new(spec));
    Ok(Arc::new(ProjectionExec::try_new(columns, Arc::new(join))?))
}

/// Columns of a schema, for a projection.
pub(super) fn physical_columns(
    schema: &Schema,
    indices: impl IntoIterator<Item = usize>,
) -> Vec<(Arc<dyn PhysicalExpr>, String)> {
    let column = |index| {
        let name = schema.field(index).name();
        (Arc::new(Column::new(name, index)) as _, name.clone())
    };
    indices.into_iter().map(column).collect()
}
