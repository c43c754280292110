//! What DataFusion's protobuf, or the library's division of files, would silently change. It stays in the session.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::file_format::json::JsonFormat;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::physical_plan::{CsvSource, FileScanConfig};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use super::Plan;
use super::placement::source;

pub(super) fn is_lossy(plan: &Plan) -> bool {
    if let Some(windows) = plan.downcast_ref::<WindowAggExec>() {
        !windows.window_expr().iter().all(is_plain_window)
    } else if let Some(windows) = plan.downcast_ref::<BoundedWindowAggExec>() {
        !windows.window_expr().iter().all(is_plain_window)
    } else {
        source(plan).is_some_and(|scan| !is_plain_scan(scan))
    }
}

/// A `FILTER`, `IGNORE NULLS` and a reversed order are not written. Only the debug text shows them, so a call
/// whose text is unfamiliar is not sent either.
fn is_plain_window(call: &Arc<dyn WindowExpr>) -> bool {
    let text = format!("{call:?}");
    let has = |parts: &[&str]| parts.iter().any(|part| text.contains(part));
    has(&["filter: None", "is_reversed: false, ignore_nulls: false"])
        && !has(&["filter: Some", "is_reversed: true", "ignore_nulls: true"])
}

/// Compression and a line terminator are not written. The library cuts files at any line, and deals them out
/// with no regard for a partitioning.
fn is_plain_scan(scan: &FileScanConfig) -> bool {
    let csv = scan.file_source().downcast_ref::<CsvSource>();
    !scan.file_compression_type.is_compressed()
        && scan.file_source().supports_repartitioning()
        && scan.output_partitioning.is_none()
        && csv.is_none_or(|csv| csv.terminator().is_none())
}

/// Whether a file is one JSON array, which a physical plan does not show.
pub(super) fn reads_json_array(plan: &LogicalPlan) -> Result<bool> {
    let is_array = |plan: &LogicalPlan| {
        let LogicalPlan::TableScan(scan) = plan else {
            return None;
        };
        let table = source_as_provider(&scan.source).ok()?;
        let format = &table.downcast_ref::<ListingTable>()?.options().format;
        Some(
            !format
                .downcast_ref::<JsonFormat>()?
                .options()
                .newline_delimited,
        )
    };
    let search = plan.apply_with_subqueries(|plan| match is_array(plan) {
        Some(true) => Ok(TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    });
    Ok(search? == TreeNodeRecursion::Stop)
}
