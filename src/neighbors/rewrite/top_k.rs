//! The nearest rows of an index to one query:
//!
//! ```sql
//! ... FROM ix WHERE lang = 'en' ORDER BY cosine_distance(v, $1) LIMIT 10 OFFSET 20
//! ```
//!
//! The sort stays, above a search that gives its first rows. A plain table needs no rule: DataFusion's
//! top-k over our distance functions reads each vector once and holds only k rows.

use datafusion::common::alias::AliasGenerator;
use datafusion::error::Result;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, SortExpr, lit};

use super::chain::{Chain, keeps_rows};
use super::pairing::{Pairing, is_movable};
use crate::index::{IndexTable, metric_of};

pub(super) fn rewrite(plan: &LogicalPlan, names: &AliasGenerator) -> Result<Option<LogicalPlan>> {
    let LogicalPlan::Sort(sort) = plan else {
        return Ok(None);
    };
    let is_plain =
        |node: &LogicalPlan| keeps_rows(node) && !matches!(node, LogicalPlan::Subquery(_));
    let source = Chain::new(&sort.input, |node| {
        is_plain(node) || matches!(node, LogicalPlan::Filter(_))
    });
    let is_index = matches!(source.bottom, LogicalPlan::TableScan(scan) if IndexTable::of(&scan.source).is_some());
    let Some(k) = sort
        .fetch
        .filter(|_| is_index && plan.all_out_ref_exprs().is_empty())
    else {
        return Ok(None);
    };
    let chain = Chain::new(plan, |node| std::ptr::eq(node, plan) || is_plain(node));
    let key = |key: &SortExpr| Ok(key.with_expr(chain.resolve(1, key.expr.clone())?));
    let order = sort.expr.iter().map(key).collect::<Result<Vec<_>>>()?;
    if !order.iter().all(|key| is_movable(&key.expr)) {
        return Ok(None);
    }
    let pairing = Pairing {
        queries: &LogicalPlanBuilder::empty(true).build()?,
        base: chain.bottom,
        conditions: Vec::new(),
        is_left: false,
        names,
    };
    let found = pairing.nearest(order, lit(i64::try_from(k).unwrap_or(i64::MAX)))?;
    found
        .filter(|found| metric_of(chain.bottom, &found.distance.row) == Some(found.distance.metric))
        .map(|found| chain.rebuild(found.plan, &found.distance, false))
        .transpose()
}
