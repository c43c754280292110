//! Builds the result's columns for pairs of rows.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::Result;

use super::Spec;
use super::answers::Pairs;
use crate::index::Formula;
use crate::table::Table;

pub(super) struct Gather<'a> {
    pub spec: &'a Spec,
    pub queries: &'a Table,
    pub base: &'a Table,
    /// The base's columns, where its table is an index's and has others.
    pub formulas: Option<&'a [Formula]>,
}

impl Gather<'_> {
    /// The result's `columns`, which `schema` describes.
    pub fn batch(
        &self,
        pairs: &Pairs,
        columns: &[usize],
        schema: &SchemaRef,
    ) -> Result<RecordBatch> {
        let [queries, base] = self.spec.widths;
        let column = |&index: &usize| -> Result<ArrayRef> {
            let data_type = self.spec.schema.field(index).data_type();
            if index < queries {
                self.queries.take(index, data_type, &pairs.queries)
            } else if index < queries + base {
                match self.formulas {
                    Some(formulas) => formulas[index - queries].take(self.base, &pairs.rows),
                    None => self.base.take(index - queries, data_type, &pairs.rows),
                }
            } else if index == queries + base {
                Ok(Arc::new(pairs.ranks.clone()))
            } else {
                Ok(Arc::new(pairs.distances.clone()))
            }
        };
        let arrays = columns.iter().map(column).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(pairs.rows.len()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(schema),
            arrays,
            &options,
        )?)
    }
}
