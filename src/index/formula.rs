//! Expressions over an index's rows, evaluated only for the rows that are wanted.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use datafusion::arrow::compute::{is_not_null, not, nullif};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;

use crate::table::Table;

pub(super) type Expr = Arc<dyn PhysicalExpr>;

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

pub(super) fn replace_columns(expr: &Expr, with: impl Fn(&Column) -> Expr) -> Result<Expr> {
    let replace = |part: Expr| {
        Ok(match part.downcast_ref::<Column>() {
            Some(column) => Transformed::yes(with(column)),
            None => Transformed::no(part),
        })
    };
    Arc::clone(expr).transform_up(replace).data()
}
