//! Lateral subqueries that take the nearest rows, which DataFusion plans but cannot run:
//!
//! ```sql
//! ... FROM a, LATERAL (SELECT ... FROM b WHERE b.zip = a.zip ORDER BY l2_distance(a.v, b.v) LIMIT 5)
//! ```

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, TableReference};
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Filter, JoinType, LogicalPlan, SortExpr, cast, lit, when};

use super::chain::{Chain, keeps_rows, project};
use super::pairing::{Found, Pairing, columns, is_constant, is_correlated};

pub(super) fn rewrite(plan: &LogicalPlan, names: &AliasGenerator) -> Result<Option<LogicalPlan>> {
    let LogicalPlan::Join(join) = plan else {
        return Ok(None);
    };
    let chain = Chain::new(&join.right, |node| !node.all_out_ref_exprs().is_empty());
    let Some(subquery) = Subquery::of(&chain) else {
        return Ok(None);
    };
    // A left join must know whether a query has any match, so nothing may drop matches after the search.
    let on = join.filter.clone().filter(|on| *on != lit(true));
    let is_left = join.join_type == JoinType::Left && on.is_none() && subquery.skip.is_none();
    if !(is_left || join.join_type == JoinType::Inner) || !join.on.is_empty() {
        return Ok(None);
    }

    // The base may be a table that the left side has too, so its columns get names of their own.
    let (inner, prefix) = (chain.bottom.schema(), names.next("__knn_base"));
    let own_name = |index: usize| format!("{prefix}_{index}");
    let renamed = columns(inner)
        .enumerate()
        .map(|(index, column)| column.alias(own_name(index)));
    let base = project(chain.bottom.clone(), renamed)?;
    let flatten = |level: usize, expr: Expr| {
        let rename = |expr: Expr| {
            Ok(match expr {
                Expr::Column(column) => Transformed::yes(Expr::Column(Column::new_unqualified(
                    own_name(inner.index_of_column(&column)?),
                ))),
                Expr::OuterReferenceColumn(_, column) if join.left.schema().has_column(&column) => {
                    Transformed::yes(Expr::Column(column))
                }
                other => Transformed::no(other),
            })
        };
        chain.resolve(level, expr)?.transform_up(rename).data()
    };
    let mut conditions = Vec::new();
    for (level, predicate) in subquery.filters {
        conditions.extend(split_conjunction_owned(flatten(
            level + 1,
            predicate.clone(),
        )?));
    }
    let key =
        |key: &SortExpr| Ok(key.with_expr(flatten(subquery.sort_level + 1, key.expr.clone())?));
    let order = subquery.order.iter().map(key).collect::<Result<_>>()?;
    let selected = columns(join.right.schema())
        .map(|column| flatten(0, column))
        .collect::<Result<Vec<_>>>()?;
    let pairing = Pairing {
        queries: &join.left,
        base: &base,
        conditions,
        is_left,
        names,
    };
    let k = subquery
        .skip
        .iter()
        .cloned()
        .fold(subquery.fetch, std::ops::Add::add);
    let found = pairing
        .nearest(order, k)?
        .filter(|_| !selected.iter().any(is_correlated));
    let Some(Found {
        plan,
        rank,
        distance,
    }) = found
    else {
        return Ok(None);
    };

    let output = |(expr, (table, field)): (Expr, (Option<&TableReference>, &FieldRef))| {
        let expr = distance.substitute(expr)?;
        let is_null_anyway = expr
            .try_as_col()
            .is_some_and(|column| !join.left.schema().has_column(column));
        let expr = if is_left && !is_null_anyway {
            when(rank.clone().is_not_null(), expr).end()?
        } else {
            expr
        };
        Ok(expr.alias_qualified(table.cloned(), field.name()))
    };
    let outputs = selected
        .into_iter()
        .zip(join.right.schema().iter())
        .map(output)
        .collect::<Result<Vec<_>>>()?;
    let past_skip = subquery.skip.map(|skip| {
        let skip = cast(skip, DataType::UInt64);
        rank.clone().gt(skip)
    });
    let plan = project(
        filter(plan, past_skip)?,
        columns(join.left.schema()).chain(outputs),
    )?;
    filter(plan, on).map(Some)
}

fn filter(plan: LogicalPlan, predicate: Option<Expr>) -> Result<LogicalPlan> {
    match predicate {
        Some(predicate) => Filter::try_new(predicate, Arc::new(plan)).map(LogicalPlan::Filter),
        None => Ok(plan),
    }
}

/// A limit over a sort over filters, with any projections between them.
struct Subquery<'a> {
    fetch: Expr,
    skip: Option<Expr>,
    sort_level: usize,
    order: &'a [SortExpr],
    /// Each with its level.
    filters: Vec<(usize, &'a Expr)>,
}

impl<'a> Subquery<'a> {
    fn of(chain: &Chain<'a>) -> Option<Self> {
        let is_lateral = chain
            .nodes
            .iter()
            .any(|node| matches!(node, LogicalPlan::Subquery(_)));
        if !is_lateral || !chain.bottom.all_out_ref_exprs().is_empty() {
            return None;
        }
        let mut steps = chain
            .nodes
            .iter()
            .copied()
            .enumerate()
            .filter(|(_, node)| !keeps_rows(node))
            .peekable();
        let limit = steps.next_if(|(_, node)| matches!(node, LogicalPlan::Limit(_)));
        let (sort_level, LogicalPlan::Sort(sort)) = steps.next()? else {
            return None;
        };
        // A prepared statement is optimised twice, and by then its limit may be in the sort.
        let (fetch, skip) = match limit {
            Some((_, LogicalPlan::Limit(limit))) => (
                limit.fetch.as_deref()?.clone(),
                limit.skip.as_deref().cloned(),
            ),
            _ => (lit(i64::try_from(sort.fetch?).ok()?), None),
        };
        let predicate = |(level, node): (usize, &'a LogicalPlan)| match node {
            LogicalPlan::Filter(filter) => Some((level, &filter.predicate)),
            _ => None,
        };
        (is_constant(&fetch) && skip.iter().all(is_constant)).then_some(Self {
            fetch,
            skip: skip.filter(|skip| *skip != lit(0_i64)),
            sort_level,
            order: &sort.expr,
            filters: steps.map(predicate).collect::<Option<_>>()?,
        })
    }
}
