//! An index as the base of a search, with the filter and the columns that a plan put over its scan.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, LambdaExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_cuda_kernels::distance::Metric;

use super::formula::{Expr, replace_columns};
use super::scan::IndexScanExec;
use super::snapshot::Snapshot;

/// The expressions are over the index's columns.
#[derive(Debug, Clone)]
pub(crate) struct IndexBase {
    pub snapshot: Arc<Snapshot>,
    pub filter: Option<Expr>,
    pub columns: Vec<Expr>,
}

impl IndexBase {
    /// Takes the place of a plan that only filters and projects an index, if the plan's last column is
    /// the index's vector and this is its metric.
    pub fn of(plan: &Arc<dyn ExecutionPlan>, metric: Metric) -> Option<Self> {
        let base = Self::absorb(plan)?;
        let vector = base.columns.last()?.downcast_ref::<Column>()?.index();
        let definition = &base.snapshot.definition;
        (vector == definition.vector && metric == definition.metric).then_some(base)
    }

    fn absorb(plan: &Arc<dyn ExecutionPlan>) -> Option<Self> {
        if let Some(scan) = plan.downcast_ref::<IndexScanExec>() {
            let fields = scan.snapshot.definition.schema.fields();
            let column = |&index: &usize| {
                Some(Arc::new(Column::new(fields.get(index)?.name(), index)) as Expr)
            };
            return Some(Self {
                snapshot: Arc::clone(&scan.snapshot),
                filter: None,
                columns: scan.columns.iter().map(column).collect::<Option<_>>()?,
            });
        }
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            let base = Self::absorb(projection.input())?;
            // A volatile value must be the same for the filter and for every query that matches the row.
            let exprs = projection
                .expr()
                .iter()
                .map(|own| base.restate(&own.expr).filter(|expr| !is_volatile(expr)));
            return Some(Self {
                columns: exprs.collect::<Option<_>>()?,
                ..base
            });
        }
        let filter = plan.downcast_ref::<FilterExec>()?;
        let base = Self::absorb(filter.input())
            .filter(|_| filter.projection().is_none() && filter.fetch().is_none())?;
        let mut predicate = base.restate(filter.predicate())?;
        if let Some(first) = &base.filter {
            predicate = Arc::new(BinaryExpr::new(Arc::clone(first), Operator::And, predicate));
        }
        Some(Self {
            filter: Some(predicate),
            ..base
        })
    }

    /// An expression over these columns as one over the index's. A lambda numbers its variables
    /// after the columns of its own input, so it cannot move.
    fn restate(&self, expr: &Expr) -> Option<Expr> {
        let is_fixed = expr.exists(|part| Ok(part.is::<LambdaExpr>())).ok()?;
        replace_columns(expr, |column| Arc::clone(&self.columns[column.index()]))
            .ok()
            .filter(|_| !is_fixed)
    }
}
