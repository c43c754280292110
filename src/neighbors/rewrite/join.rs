//! Joins that keep only near pairs:
//!
//! ```sql
//! ... FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY l2_distance(a.v, b.v)) <= 5
//! ... FROM a JOIN b ON a.id < b.id AND cosine_distance(a.v, b.v) < 0.05
//! ```
//!
//! The window and its filter stay, above a search that gives the first k pairs of each row of `a`.
//! The first k of a partition are among those, however many rows of `a` share it.

use datafusion::common::alias::AliasGenerator;
use datafusion::common::{NullEquality, ScalarValue};
use datafusion::error::Result;
use datafusion::functions_window::row_number::RowNumber;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::utils::{split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    BinaryExpr, Expr, Join, JoinType, LogicalPlan, Operator, SortExpr, WindowFunctionDefinition,
    lit,
};

use super::chain::{Chain, keeps_rows, project};
use super::pairing::{Found, Pairing, columns, is_movable, reads_only};

pub(super) fn rewrite(plan: &LogicalPlan, names: &AliasGenerator) -> Result<Option<LogicalPlan>> {
    let chain = Chain::new(plan, |node| !matches!(node, LogicalPlan::Subquery(_)));
    let LogicalPlan::Join(join) = chain.bottom else {
        return Ok(None);
    };
    // DataFusion leaves a filter above the join if it holds a subquery. A search can meet it early.
    let (mut level, mut filters) = (chain.nodes.len(), Vec::new());
    for node in chain.nodes.iter().rev() {
        match node {
            LogicalPlan::Filter(filter)
                if join.join_type == JoinType::Inner
                    && is_movable(&chain.resolve(level, filter.predicate.clone())?) =>
            {
                filters.extend(split_conjunction_owned(
                    chain.resolve(level, filter.predicate.clone())?,
                ));
            }
            _ if keeps_rows(node) => {}
            _ => break,
        }
        level -= 1;
    }
    let pairings = || pairings(join, &filters, names);
    let found = match level
        .checked_sub(1)
        .map(|level| first_k(&chain, level, pairings()))
        .transpose()?
        .flatten()
    {
        Some(found) => Some(found),
        None => pairings()
            .find_map(|pairing| pairing.within().transpose())
            .transpose()?,
    };
    let Some(Found { plan, distance, .. }) = found else {
        return Ok(None);
    };
    let column = Expr::from(
        plan.schema()
            .qualified_field_with_unqualified_name(&distance.name)?,
    );
    chain
        .rebuild(
            project(plan, columns(&join.schema).chain([column]))?,
            &distance,
            join.join_type != JoinType::Inner,
        )
        .map(Some)
}

/// The ways to read the join as queries and a base.
fn pairings<'a>(
    join: &'a Join,
    filters: &'a [Expr],
    names: &'a AliasGenerator,
) -> impl Iterator<Item = Pairing<'a>> {
    let sides = match join.join_type {
        JoinType::Inner => vec![(&join.left, &join.right), (&join.right, &join.left)],
        JoinType::Left => vec![(&join.left, &join.right)],
        JoinType::Right => vec![(&join.right, &join.left)],
        _ => Vec::new(),
    };
    let is_plain = || {
        (join.on.is_empty() || join.null_equality == NullEquality::NullEqualsNothing)
            && join.right.all_out_ref_exprs().is_empty()
    };
    sides
        .into_iter()
        .filter(move |_| is_plain())
        .map(move |(queries, base)| Pairing {
            queries,
            base,
            conditions: (join
                .on
                .iter()
                .map(|(left, right)| left.clone().eq(right.clone())))
            .chain(
                join.filter
                    .iter()
                    .flat_map(split_conjunction)
                    .chain(filters)
                    .cloned(),
            )
            .collect(),
            is_left: join.join_type != JoinType::Inner,
            names,
        })
}

/// The search for a window at `level` that numbers the rows by distance, under a filter on that number.
fn first_k<'a>(
    chain: &Chain<'_>,
    level: usize,
    pairings: impl Iterator<Item = Pairing<'a>>,
) -> Result<Option<Found>> {
    let Some((window, k)) = row_number(chain.nodes[level]).zip(most_rank(chain, level)?) else {
        return Ok(None);
    };
    let resolve = |expr: &Expr| chain.resolve(level + 1, expr.clone());
    let partition = window
        .partition_by
        .iter()
        .map(resolve)
        .collect::<Result<Vec<_>>>()?;
    let key = |key: &SortExpr| Ok(key.with_expr(resolve(&key.expr)?));
    let order = window
        .order_by
        .iter()
        .map(key)
        .collect::<Result<Vec<_>>>()?;
    pairings
        .filter(|pairing| {
            partition
                .iter()
                .all(|key| reads_only(key, pairing.queries) && is_movable(key))
        })
        .find_map(|pairing| pairing.nearest(order.clone(), lit(k)).transpose())
        .transpose()
}

/// The window of a node that computes `row_number()` and nothing else.
fn row_number(node: &LogicalPlan) -> Option<&WindowFunctionParams> {
    let LogicalPlan::Window(window) = node else {
        return None;
    };
    let mut expr = window
        .window_expr
        .first()
        .filter(|_| window.window_expr.len() == 1)?;
    while let Expr::Alias(alias) = expr {
        expr = &alias.expr;
    }
    let Expr::WindowFunction(call) = expr else {
        return None;
    };
    matches!(&call.fun, WindowFunctionDefinition::WindowUDF(function) if function.inner().is::<RowNumber>()).then_some(&call.params)
}

/// The greatest row number that passes the filters above the window at `level`. Any other node between
/// them could tell that rows are missing.
fn most_rank(chain: &Chain<'_>, level: usize) -> Result<Option<i64>> {
    let Some(number) = columns(chain.nodes[level].schema()).last() else {
        return Ok(None);
    };
    let above = Chain {
        nodes: chain.nodes[..level].to_vec(),
        bottom: chain.nodes[level],
    };
    let mut limits = Vec::new();
    for (level, node) in above
        .nodes
        .iter()
        .enumerate()
        .rev()
        .filter(|(_, node)| !keeps_rows(node))
    {
        let LogicalPlan::Filter(filter) = node else {
            break;
        };
        let predicate = above.resolve(level + 1, filter.predicate.clone())?;
        limits.extend(
            split_conjunction(&predicate)
                .into_iter()
                .filter_map(|condition| limit(condition, &number)),
        );
    }
    Ok(limits.into_iter().min())
}

/// The greatest value of `number` that the condition lets pass.
fn limit(condition: &Expr, number: &Expr) -> Option<i64> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else {
        return None;
    };
    let (op, bound) = match (&**left, &**right) {
        (left, Expr::Literal(ScalarValue::UInt64(bound), _)) if left == number => (*op, bound),
        (Expr::Literal(ScalarValue::UInt64(bound), _), right) if right == number => {
            (op.swap()?, bound)
        }
        _ => return None,
    };
    let bound = i64::try_from((*bound)?).ok()?;
    match op {
        Operator::Eq | Operator::LtEq => Some(bound),
        Operator::Lt => Some((bound - 1).max(0)),
        _ => None,
    }
}
