//! An index as the base of a search, with the filter and the columns that a plan put over its scan.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use datafusion::arrow::compute::{is_not_null, not, nullif};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, LambdaExpr};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_cuda_kernels::distance::Metric;

use super::scan::IndexScanExec;
use super::snapshot::Snapshot;
use crate::neighbors::exec::table::Table;

type Expr = Arc<dyn PhysicalExpr>;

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

fn replace_columns(expr: &Expr, with: impl Fn(&Column) -> Expr) -> Result<Expr> {
    let replace = |part: Expr| {
        Ok(match part.downcast_ref::<Column>() {
            Some(column) => Transformed::yes(with(column)),
            None => Transformed::no(part),
        })
    };
    Arc::clone(expr).transform_up(replace).data()
}

/// An expression over an index's rows, which touches only the columns that it reads.
#[derive(Debug, Clone)]
pub(crate) struct Formula {
    /// Over the columns that it reads, which `schema` describes.
    pub(super) expr: Expr,
    pub(super) reads: Vec<usize>,
    schema: SchemaRef,
}

impl Formula {
    pub fn new(expr: &Expr, schema: &Schema) -> Result<Self> {
        let mut reads = Vec::from_iter(collect_columns(expr).iter().map(Column::index));
        reads.sort_unstable();
        let narrow = |column: &Column| -> Expr {
            Arc::new(Column::new(
                column.name(),
                reads.partition_point(|&read| read < column.index()),
            ))
        };
        let fields = reads
            .iter()
            .map(|&read| Field::clone(schema.field(read)).with_nullable(true));
        Ok(Self {
            expr: replace_columns(expr, narrow)?,
            schema: Arc::new(Schema::new(Vec::from_iter(fields))),
            reads,
        })
    }

    /// The values for these rows. A NULL row gives NULL.
    pub fn take(&self, table: &Table, rows: &UInt32Array) -> Result<ArrayRef> {
        let read =
            |(&index, field): (&usize, &Arc<Field>)| table.take(index, field.data_type(), rows);
        let mut columns = self
            .reads
            .iter()
            .zip(self.schema.fields())
            .map(read)
            .collect::<Result<Vec<_>>>()?;
        if self.expr.is::<Column>() {
            return Ok(columns.remove(0));
        }
        let wanted = (rows.null_count() > 0)
            .then(|| is_not_null(rows))
            .transpose()?;
        self.evaluate(columns, rows.len(), wanted.as_ref())
    }

    /// The values for a batch of the index. Rows that are not `wanted` give NULL, and cause no error.
    pub(super) fn over(
        &self,
        batch: &RecordBatch,
        wanted: Option<&BooleanArray>,
    ) -> Result<ArrayRef> {
        let columns = self
            .reads
            .iter()
            .map(|&read| Arc::clone(batch.column(read)));
        self.evaluate(columns.collect(), batch.num_rows(), wanted)
    }

    fn evaluate(
        &self,
        columns: Vec<ArrayRef>,
        rows: usize,
        wanted: Option<&BooleanArray>,
    ) -> Result<ArrayRef> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)?;
        let Some(wanted) = wanted else {
            return self.expr.evaluate(&batch)?.into_array(rows);
        };
        // A constant comes back for the rows that are not wanted too.
        let values = self
            .expr
            .evaluate_selection(&batch, wanted)?
            .into_array(rows)?;
        Ok(nullif(&values, &not(wanted)?)?)
    }
}
