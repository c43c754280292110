//! The base of a distance matrix: its batches, left where they are and read in the order of the ids.

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::{SortColumn, SortOptions, lexsort_to_indices};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion_cuda_kernels::distance::{Metric, Rows};
use datafusion_cuda_kernels::vectors::Values;
use futures::TryStreamExt;

use crate::table::concat_keys;
use crate::vector::VectorColumn;

/// The batches of a base, as they arrived.
pub(super) struct Unsorted {
    ids: Vec<ArrayRef>,
    columns: Vec<VectorColumn>,
}

pub(super) struct Base {
    columns: Vec<VectorColumn>,
    /// The batch and the row of each vector.
    order: Vec<(u32, u32)>,
}

impl Unsorted {
    /// Reads batches of an id and a vector, and charges them to `reservation`.
    pub async fn collect(
        mut batches: SendableRecordBatchStream,
        metric: Metric,
        reservation: &MemoryReservation,
    ) -> Result<Self> {
        let (mut ids, mut columns) = (Vec::new(), Vec::new());
        while let Some(batch) = batches.try_next().await? {
            let (id, column) = (
                batch.column(0),
                VectorColumn::try_new(batch.column(1), metric)?,
            );
            let order_bytes = batch.num_rows() * size_of::<(u32, u32)>();
            reservation
                .try_grow(column.size() + id.to_data().get_slice_memory_size()? + order_bytes)?;
            ids.push(id.clone());
            columns.push(column);
        }
        Ok(Self { ids, columns })
    }

    pub fn sort(self) -> Result<Base> {
        let places = self
            .ids
            .iter()
            .zip(0..)
            .flat_map(|(ids, batch)| (0..ids.len() as u32).map(move |row| (batch, row)));
        let mut order: Vec<_> = places.collect();
        if !order.is_empty() {
            let ids = concat_keys(&self.ids.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
            let nulls_last = SortOptions {
                descending: false,
                nulls_first: false,
            };
            let sorted = lexsort_to_indices(
                &[SortColumn {
                    values: ids,
                    options: Some(nulls_last),
                }],
                None,
            )?;
            order = sorted
                .values()
                .iter()
                .map(|&index| order[index as usize])
                .collect();
        }
        Ok(Base {
            columns: self.columns,
            order,
        })
    }
}

impl Rows for Base {
    fn count(&self) -> usize {
        self.order.len()
    }

    fn row(&self, index: usize) -> Values<'_> {
        let (batch, row) = self.order[index];
        self.columns[batch as usize].vectors().row(row as usize)
    }
}
