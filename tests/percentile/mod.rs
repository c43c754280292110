//! Percentiles against exact quantiles, on seeded random input.

mod distributions;
mod keys;
mod limits;
mod oracle;
mod properties;

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::datasource::MemTable;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};

use crate::suite::{Device, Result, Suite};

pub fn add(suite: &mut Suite) {
    distributions::add(suite);
    keys::add(suite);
    limits::add(suite);
    properties::add(suite);
}

/// How the table `t` is cut up.
#[derive(Debug, Clone, Copy)]
struct Layout {
    partitions: usize,
    batch_rows: usize,
}

impl Layout {
    fn over(partitions: usize) -> Self {
        Self {
            partitions,
            batch_rows: 8192,
        }
    }

    fn session(self, device: Device, table: &RecordBatch) -> Result<SessionContext> {
        self.session_with(device, table, RuntimeEnvBuilder::new())
    }

    /// Each partition gets one stretch of the rows, as slices that share the table's buffers.
    fn session_with(
        self,
        device: Device,
        table: &RecordBatch,
        runtime: RuntimeEnvBuilder,
    ) -> Result<SessionContext> {
        let rows = table.num_rows();
        let mut partitions = vec![Vec::new(); self.partitions];
        for start in (0..rows).step_by(self.batch_rows) {
            let batch = table.slice(start, self.batch_rows.min(rows - start));
            partitions[start * self.partitions / rows].push(batch);
        }
        let config = SessionConfig::new()
            .with_target_partitions(self.partitions)
            .with_batch_size(self.batch_rows);
        let context = device.context_with(config, runtime);
        context.register_table(
            "t",
            Arc::new(MemTable::try_new(table.schema(), partitions)?),
        )?;
        Ok(context)
    }
}

/// Numbers as they are, and temporal values in their own unit.
fn numbers(array: &ArrayRef) -> Result<Vec<f64>> {
    let array = match array.data_type().is_temporal() {
        true => cast(array, &DataType::Int64)?,
        false => Arc::clone(array),
    };
    assert_eq!(array.null_count(), 0);
    let floats = cast(&array, &DataType::Float64)?;
    Ok(floats.as_primitive::<Float64Type>().values().to_vec())
}

/// The list in one row of a column.
fn list(column: &ArrayRef, row: usize) -> Result<Vec<f64>> {
    assert!(column.is_valid(row), "row {row} is NULL");
    numbers(&column.as_list::<i32>().value(row))
}
