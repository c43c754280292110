//! `ann_search` for each row of another relation, which becomes one join:
//!
//! ```sql
//! ... FROM a, LATERAL ann_search((SELECT * FROM b WHERE b.zip = a.zip), v, a.v, k => 5)
//! ```

use std::any::Any;

use datafusion::common::alias::AliasGenerator;
use datafusion::error::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, SortExpr, ident};

use super::chain::{Chain, keeps_rows};
use super::lateral::{Flattened, condition_of, filter, joined, with_outer_columns};
use super::pairing::{Pairing, columns, is_correlated};
use crate::neighbors::exec::Function;
use crate::neighbors::operation::{KnnJoinOperation, Origin};
use crate::planner::Node;

pub(super) fn rewrite(plan: &LogicalPlan, names: &AliasGenerator) -> Result<Option<LogicalPlan>> {
    let LogicalPlan::Join(join) = plan else {
        return Ok(None);
    };
    let is_simple = |node: &LogicalPlan| keeps_rows(node) || matches!(node, LogicalPlan::Filter(_));
    let above = Chain::new(&join.right, is_simple);
    let Some(node) = Node::of(above.bottom).filter(|_| above.is_lateral()) else {
        return Ok(None);
    };
    let operation = (&*node.operation as &dyn Any).downcast_ref::<KnnJoinOperation>();
    let Some(operation) =
        operation.filter(|operation| operation.origin.function() == Function::AnnSearch)
    else {
        return Ok(None);
    };
    let [LogicalPlan::Projection(query), rows] = &node.inputs[..] else {
        return Ok(None);
    };
    let below = Chain::new(rows, |node| {
        is_simple(node) && !node.all_out_ref_exprs().is_empty()
    });
    let is_one_query =
        matches!(&*query.input, LogicalPlan::EmptyRelation(empty) if empty.produce_one_row);
    if !is_one_query || !node.filters.is_empty() || !below.bottom.all_out_ref_exprs().is_empty() {
        return Ok(None);
    }

    // The base has the result's columns, then its ties, then its vector.
    let flattened = Flattened::new(&below, &join.left, names)?;
    let mut inputs = columns(rows.schema())
        .map(|column| flattened.expr(0, column))
        .collect::<Result<Vec<_>>>()?;
    let Some(vector) = inputs.pop() else {
        return Ok(None);
    };
    let ties = inputs
        .split_off(inputs.len() - operation.ties.len())
        .into_iter()
        .zip(&operation.ties);
    let ties: Vec<_> = ties
        .map(|(tie, order)| SortExpr::new(tie, !order.descending, order.nulls_first))
        .collect();
    let distance = names.next("__knn_distance");
    let rank = names.next("__knn_rank");
    inputs.extend([ident(&rank), ident(&distance)]);
    let restate = |level: usize, expr: Expr| {
        let expr = above.resolve(level, expr)?;
        with_outer_columns(expr, &join.left, |column| {
            Ok(inputs[node.schema.index_of_column(column)?].clone())
        })
    };

    // A left join must know whether a query has any match, so nothing may drop matches after the search.
    let on = condition_of(join);
    let after = above
        .filters()
        .map(|(level, predicate)| restate(level + 1, predicate.clone()));
    let after = conjunction(after.collect::<Result<Vec<_>>>()?);
    let is_left = join.join_type == JoinType::Left && on.is_none() && after.is_none();
    let pairing = Pairing {
        queries: &join.left,
        base: &flattened.base,
        conditions: flattened.conditions()?,
        is_left,
        names,
    };
    let query = with_outer_columns(query.expr[0].clone().unalias(), &join.left, |column| {
        Ok(column.clone().into())
    })?;
    let selected = columns(join.right.schema())
        .map(|column| restate(0, column))
        .collect::<Result<Vec<_>>>()?;
    let is_flat = !selected
        .iter()
        .chain(&after)
        .chain([&query])
        .any(is_correlated)
        && !above.is_repeated_in(selected.iter().chain(&after));
    let is_of_base =
        (ties.iter().map(|tie| &tie.expr).chain([&vector])).all(|expr| pairing.is_of_base(expr));
    if !(is_left || join.join_type == JoinType::Inner) || !is_flat || !is_of_base {
        return Ok(None);
    }
    let origin = Origin::AnnSearch { is_left };
    let Some(search) = pairing.join([query, vector], ties, origin, [rank.clone(), distance], Ok)?
    else {
        return Ok(None);
    };
    let search = filter(search.plan(node.options.clone())?, after)?;
    filter(
        joined(search, join, selected, is_left.then(|| ident(rank)))?,
        on,
    )
    .map(Some)
}
