//! Lateral subqueries that take the nearest rows, which DataFusion plans but cannot run:
//!
//! ```sql
//! ... FROM a, LATERAL (SELECT ... FROM b WHERE b.zip = a.zip ORDER BY l2_distance(a.v, b.v) LIMIT 5)
//! ```

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, NullEquality, TableReference};
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Expr, Filter, Join, JoinType, LogicalPlan, Operator, SortExpr, binary_expr, cast, lit, when,
};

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
    let on = condition_of(join);
    let is_left = join.join_type == JoinType::Left && on.is_none() && subquery.skip.is_none();
    if !(is_left || join.join_type == JoinType::Inner) {
        return Ok(None);
    }

    let flattened = Flattened::new(&chain, &join.left, names)?;
    let key = |key: &SortExpr| {
        Ok(key.with_expr(flattened.expr(subquery.sort_level + 1, key.expr.clone())?))
    };
    let order = subquery.order.iter().map(key).collect::<Result<_>>()?;
    let selected = columns(join.right.schema())
        .map(|column| flattened.expr(0, column))
        .collect::<Result<Vec<_>>>()?;
    let pairing = Pairing {
        queries: &join.left,
        base: &flattened.base,
        conditions: flattened.conditions()?,
        is_left,
        names,
    };
    // No base has more rows than this, and two such counts add up without overflow.
    let clamped = |count: Expr, if_null: i64| {
        let most = lit(i64::from(u32::MAX));
        when(count.clone().is_null(), lit(if_null))
            .when(count.clone().gt(most.clone()), most)
            .otherwise(count)
    };
    let skip = subquery.skip.map(|skip| clamped(skip, 0)).transpose()?;
    let k = match &skip {
        Some(skip) => clamped(subquery.fetch, u32::MAX.into())? + skip.clone(),
        None => subquery.fetch,
    };
    let found = pairing
        .nearest(order, k)?
        .filter(|_| !selected.iter().any(is_correlated) && !chain.is_repeated_in(&selected));
    let Some(Found {
        plan,
        rank,
        distance,
    }) = found
    else {
        return Ok(None);
    };

    let selected = selected.into_iter().map(|expr| distance.substitute(expr));
    let selected = selected.collect::<Result<_>>()?;
    let past_skip = skip.map(|skip| {
        let skip = cast(skip, DataType::UInt64);
        rank.clone().gt(skip)
    });
    let plan = joined(
        filter(plan, past_skip)?,
        join,
        selected,
        is_left.then_some(rank),
    )?;
    filter(plan, on).map(Some)
}

/// What a join's `ON` or `USING` asks, unless that is nothing.
pub(super) fn condition_of(join: &Join) -> Option<Expr> {
    let equal = match join.null_equality {
        NullEquality::NullEqualsNothing => Operator::Eq,
        NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
    };
    let keys = (join.on.iter().cloned()).map(|(left, right)| binary_expr(left, equal, right));
    conjunction(keys.chain(join.filter.clone().filter(|on| *on != lit(true))))
}

/// The bottom of a lateral subquery, as a relation beside the left side.
pub(super) struct Flattened<'a> {
    chain: &'a Chain<'a>,
    left: &'a LogicalPlan,
    /// It may be a table that the left side has too, so its columns get names of their own.
    pub base: LogicalPlan,
}

impl<'a> Flattened<'a> {
    pub fn new(
        chain: &'a Chain<'a>,
        left: &'a LogicalPlan,
        names: &AliasGenerator,
    ) -> Result<Self> {
        let prefix = names.next("__knn_base");
        let renamed = columns(chain.bottom.schema())
            .enumerate()
            .map(|(index, column)| column.alias(format!("{prefix}_{index}")));
        let base = project(chain.bottom.clone(), renamed)?;
        Ok(Self { chain, left, base })
    }

    /// An expression over the output of the chain's node at `level`, as one over the two relations.
    pub fn expr(&self, level: usize, expr: Expr) -> Result<Expr> {
        with_outer_columns(self.chain.resolve(level, expr)?, self.left, |column| {
            let index = self.chain.bottom.schema().index_of_column(column)?;
            Ok(self.base.schema().qualified_field(index).into())
        })
    }

    pub fn conditions(&self) -> Result<Vec<Expr>> {
        let mut conditions = Vec::new();
        for (level, predicate) in self.chain.filters() {
            conditions.extend(split_conjunction_owned(
                self.expr(level + 1, predicate.clone())?,
            ));
        }
        Ok(conditions)
    }
}

/// Turns the references to `left` into its columns, and the expression's own columns into what `own` gives.
pub(super) fn with_outer_columns(
    expr: Expr,
    left: &LogicalPlan,
    own: impl Fn(&Column) -> Result<Expr>,
) -> Result<Expr> {
    let replace = |expr: Expr| {
        Ok(match expr {
            Expr::Column(column) => Transformed::yes(own(&column)?),
            Expr::OuterReferenceColumn(_, column) if left.schema().has_column(&column) => {
                Transformed::yes(Expr::Column(column))
            }
            other => Transformed::no(other),
        })
    };
    expr.transform_up(replace).data()
}

/// The join's columns from a search, with `selected` as its right side's. A left join gives its `rank`,
/// which is NULL where they must be.
pub(super) fn joined(
    search: LogicalPlan,
    join: &Join,
    selected: Vec<Expr>,
    rank: Option<Expr>,
) -> Result<LogicalPlan> {
    let output = |(expr, (table, field)): (Expr, (Option<&TableReference>, &FieldRef))| {
        let is_null_anyway = expr
            .try_as_col()
            .is_some_and(|column| !join.left.schema().has_column(column));
        let expr = match rank.clone().filter(|_| !is_null_anyway) {
            Some(rank) => when(rank.is_not_null(), expr).end()?,
            None => expr,
        };
        Ok(expr.alias_qualified(table.cloned(), field.name()))
    };
    let outputs = selected.into_iter().zip(join.right.schema().iter());
    let outputs = outputs.map(output).collect::<Result<Vec<_>>>()?;
    project(search, columns(join.left.schema()).chain(outputs))
}

pub(super) fn filter(plan: LogicalPlan, predicate: Option<Expr>) -> Result<LogicalPlan> {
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
}

impl<'a> Subquery<'a> {
    fn of(chain: &Chain<'a>) -> Option<Self> {
        if !chain.is_lateral() || !chain.bottom.all_out_ref_exprs().is_empty() {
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
        let only_filters = steps.all(|(_, node)| matches!(node, LogicalPlan::Filter(_)));
        (only_filters && is_constant(&fetch) && skip.iter().all(is_constant)).then_some(Self {
            fetch,
            skip: skip.filter(|skip| *skip != lit(0_i64)),
            sort_level,
            order: &sort.expr,
        })
    }
}
