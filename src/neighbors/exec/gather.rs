//! Builds the result's columns for pairs of rows.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, Float64Array, RecordBatch, RecordBatchOptions, UInt64Array, new_null_array,
};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::Result;

use super::Spec;
use super::base::Table;

/// A row of the result.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub query: u32,
    pub row: u32,
    /// 0 for a query without a match.
    pub rank: u32,
    /// NaN stands for NULL.
    pub distance: f64,
}

impl Pair {
    pub fn unmatched(query: u32) -> Self {
        Self {
            query,
            row: 0,
            rank: 0,
            distance: f64::NAN,
        }
    }
}

pub(super) struct Gather<'a> {
    pub spec: &'a Spec,
    pub queries: &'a Table,
    pub base: &'a Table,
}

impl Gather<'_> {
    /// The result's `columns`, which `schema` describes.
    pub fn batch(
        &self,
        pairs: &[Pair],
        columns: &[usize],
        schema: &SchemaRef,
    ) -> Result<RecordBatch> {
        let [queries, base] = self.spec.widths;
        let (mut query_rows, mut base_rows) = (None, None);
        let missing = (self.base.batches.len(), 0);
        let column = |&index: &usize| -> Result<ArrayRef> {
            if index < queries {
                let locate = |pair: &Pair| self.queries.locate(pair.query as usize);
                let rows: &Vec<_> =
                    query_rows.get_or_insert_with(|| pairs.iter().map(locate).collect());
                Ok(interleave(&self.queries.column(index), rows)?)
            } else if index < queries + base {
                let locate = |pair: &Pair| {
                    if pair.rank == 0 {
                        missing
                    } else {
                        self.base.locate(pair.row as usize)
                    }
                };
                let rows: &Vec<_> =
                    base_rows.get_or_insert_with(|| pairs.iter().map(locate).collect());
                let null = rows
                    .contains(&missing)
                    .then(|| new_null_array(self.spec.schema.field(index).data_type(), 1));
                let mut arrays = self.base.column(index - queries);
                arrays.extend(null.as_deref());
                Ok(interleave(&arrays, rows)?)
            } else if index == queries + base {
                let ranks = pairs
                    .iter()
                    .map(|pair| (pair.rank > 0).then_some(u64::from(pair.rank)));
                Ok(Arc::new(ranks.collect::<UInt64Array>()))
            } else {
                let distances = pairs
                    .iter()
                    .map(|pair| Some(pair.distance).filter(|distance| !distance.is_nan()));
                Ok(Arc::new(distances.collect::<Float64Array>()))
            }
        };
        let arrays = columns.iter().map(column).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(pairs.len()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(schema),
            arrays,
            &options,
        )?)
    }
}
