//! A stack of nodes with one input each, through which expressions can be followed.

use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};

use super::pairing::{Distance, columns};
use crate::distance::DistanceCall;

pub(super) struct Chain<'a> {
    /// From the top down. The level of a node is its index.
    pub nodes: Vec<&'a LogicalPlan>,
    pub bottom: &'a LogicalPlan,
}

impl<'a> Chain<'a> {
    /// The longest chain from `top` whose nodes `admits` accepts.
    pub fn new(top: &'a LogicalPlan, admits: impl Fn(&LogicalPlan) -> bool) -> Self {
        let (mut nodes, mut bottom) = (Vec::new(), top);
        loop {
            let input = match bottom {
                LogicalPlan::Projection(node) => &node.input,
                LogicalPlan::SubqueryAlias(node) => &node.input,
                LogicalPlan::Subquery(node) => &node.subquery,
                LogicalPlan::Filter(node) => &node.input,
                LogicalPlan::Window(node) => &node.input,
                LogicalPlan::Sort(node) => &node.input,
                LogicalPlan::Limit(node) => &node.input,
                _ => break,
            };
            if !admits(bottom) {
                break;
            }
            nodes.push(std::mem::replace(&mut bottom, input));
        }
        Self { nodes, bottom }
    }

    pub fn is_lateral(&self) -> bool {
        (self.nodes.iter()).any(|node| matches!(node, LogicalPlan::Subquery(_)))
    }

    /// The predicate of each filter, with its level.
    pub fn filters(&self) -> impl Iterator<Item = (usize, &'a Expr)> {
        self.nodes
            .iter()
            .enumerate()
            .filter_map(|(level, &node)| match node {
                LogicalPlan::Filter(filter) => Some((level, &filter.predicate)),
                _ => None,
            })
    }

    /// Restates an expression over the output of the node at `level` as one over the bottom's. The
    /// columns that a window adds stay as they are.
    pub fn resolve(&self, level: usize, expr: Expr) -> Result<Expr> {
        self.nodes[level..].iter().try_fold(expr, |expr, node| {
            let source = |column: &Column| {
                let index = node.schema().maybe_index_of_column(column)?;
                match node {
                    LogicalPlan::Projection(projection) => {
                        Some(projection.expr[index].clone().unalias_nested().data)
                    }
                    LogicalPlan::SubqueryAlias(alias) => {
                        Some(Expr::from(alias.input.schema().qualified_field(index)))
                    }
                    _ => None,
                }
            };
            let replace = |expr: Expr| {
                Ok(expr
                    .try_as_col()
                    .and_then(source)
                    .map_or(Transformed::no(expr), Transformed::yes))
            };
            expr.transform_up(replace).data()
        })
    }

    /// Whether these [resolved](Self::resolve) expressions call a function such as `random()` more often than
    /// the chain does, and so would see different values where it has one.
    pub fn is_repeated_in<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> bool {
        let calls = |expr: &Expr| {
            let mut count = 0;
            let counted = expr.exists(|part| {
                count += usize::from(part.is_volatile_node());
                Ok(false)
            });
            counted.map_or(0, |_| count)
        };
        let own = self.nodes.iter().flat_map(|node| node.expressions());
        exprs.into_iter().map(calls).sum::<usize>() > own.map(|expr| calls(&expr)).sum()
    }

    /// The chain on a new bottom, which has the old one's columns and then the distance. Wherever a
    /// node computed that distance it now reads the column, so the vectors need not be gathered. The
    /// column is NULL where an outer join found no match.
    pub fn rebuild(
        &self,
        mut plan: LogicalPlan,
        distance: &Distance,
        is_outer: bool,
    ) -> Result<LogicalPlan> {
        for (level, &node) in self.nodes.iter().enumerate().rev() {
            let column = Expr::from(
                plan.schema()
                    .qualified_field_with_unqualified_name(&distance.name)?,
            );
            let substitute = |expr: Expr| {
                let is_call =
                    matches!(expr, Expr::ScalarFunction(_)) && DistanceCall::of(&expr).is_some();
                let read = if is_call && (!is_outer || distance.needs_a_row()) {
                    distance.read(&self.resolve(level + 1, expr.clone())?, &column)
                } else {
                    None
                };
                Ok(read.map_or(Transformed::no(expr), Transformed::yes))
            };
            let names = NamePreserver::new(node);
            let rewrite = |expr: Expr| {
                let name = names.save(&expr);
                Ok(name.restore(expr.transform_up(substitute).data()?))
            };
            let mut exprs = node
                .expressions()
                .into_iter()
                .map(rewrite)
                .collect::<Result<Vec<_>>>()?;
            if let LogicalPlan::Projection(_) = node {
                exprs.push(column.clone());
            }
            plan = node.with_new_exprs(exprs, vec![plan])?;
        }
        let top = self.nodes.first().unwrap_or(&self.bottom);
        project(plan, columns(top.schema()))
    }
}

pub(super) fn project(
    plan: LogicalPlan,
    exprs: impl IntoIterator<Item = Expr>,
) -> Result<LogicalPlan> {
    Projection::try_new(exprs.into_iter().collect(), Arc::new(plan)).map(LogicalPlan::Projection)
}

/// Whether a node only computes and renames columns.
pub(super) fn keeps_rows(node: &LogicalPlan) -> bool {
    matches!(
        node,
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Subquery(_)
    )
}
