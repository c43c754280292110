//! Arrow data to and from Python, by the C stream interface. Buffers are shared, never copied.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::Arc;

use datafusion::arrow::array::{
    RecordBatch, RecordBatchIterator, RecordBatchOptions, RecordBatchReader,
};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream};
use datafusion::common::ScalarValue;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::Result;

const STREAM: &CStr = c"arrow_array_stream";

/// Values by the names of their columns.
pub type Row = HashMap<String, ScalarValue>;

/// Batches that are in memory.
#[pyclass(frozen, module = "datafusion_cuda._native")]
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl Rows {
    /// Reads all of an object that has `__arrow_c_stream__`.
    pub fn import(source: &Bound<'_, PyAny>) -> Result<Self> {
        let capsule = source.call_method0("__arrow_c_stream__")?;
        let capsule = capsule.cast::<PyCapsule>().map_err(PyErr::from)?;
        let stream = capsule.pointer_checked(Some(STREAM))?;
        // SAFETY: a capsule of this name holds an ArrowArrayStream, which its reader may move out.
        let mut reader = unsafe { ArrowArrayStreamReader::from_raw(stream.cast().as_ptr()) }?;
        // pandas would apply its notes on the index and the types to any result that came from the table.
        let schema = Arc::new(Schema::new(reader.schema().fields().clone()));
        let mut batches = Vec::new();
        while let Some(batch) = source.py().detach(|| reader.next()) {
            source.py().check_signals()?;
            let (_, columns, rows) = batch?.into_parts();
            let rows = RecordBatchOptions::new().with_row_count(Some(rows));
            batches.push(RecordBatch::try_new_with_options(
                Arc::clone(&schema),
                columns,
                &rows,
            )?);
        }
        Ok(Self { schema, batches })
    }

    pub fn len(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    pub fn first_row(&self) -> Result<Row> {
        let mut row = Row::new();
        if let Some(batch) = self.batches.iter().find(|batch| batch.num_rows() > 0) {
            for (field, column) in self.schema.fields().iter().zip(batch.columns()) {
                row.insert(
                    field.name().clone(),
                    ScalarValue::try_from_array(column, 0)?,
                );
            }
        }
        Ok(row)
    }

    /// Cuts the rows into `count` runs of equal length, in order.
    pub fn split(&self, count: usize) -> Vec<Vec<RecordBatch>> {
        let share = self.len().div_ceil(count);
        let (mut runs, mut done) = (vec![Vec::new(); count], 0);
        for batch in &self.batches {
            let mut start = 0;
            while start < batch.num_rows() {
                let rows = (share - done % share).min(batch.num_rows() - start);
                runs[done / share].push(batch.slice(start, rows));
                start += rows;
                done += rows;
            }
        }
        runs
    }
}

impl From<RecordBatch> for Rows {
    fn from(batch: RecordBatch) -> Self {
        Self {
            schema: batch.schema(),
            batches: vec![batch],
        }
    }
}

#[pymethods]
impl Rows {
    /// The protocol lets a producer ignore the schema that is asked for.
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let batches = self.batches.clone().into_iter().map(Ok);
        let reader = RecordBatchIterator::new(batches, self.schema.clone());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), STREAM)
    }
}
