//! Rows with vectors, left in their batches.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::compute::{cast, concat, interleave, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::Source;
use datafusion_cuda_kernels::neighbors::Rows;
use datafusion_cuda_kernels::vectors::Vectors;
use futures::TryStreamExt;
use futures::future::try_join_all;
use parking_lot::Mutex;

use crate::vector::VectorColumn;

/// Taking a value from one of many batches costs about this many times as much as copying it.
const SCATTER_COST: usize = 16;

#[derive(Default)]
pub(crate) struct Table {
    pub batches: Vec<RecordBatch>,
    vectors: Vec<VectorColumn>,
    /// The number of rows up to the end of each batch.
    ends: Vec<usize>,
    vector_bytes: usize,
    whole: Vec<Whole>,
}

/// A column of numbers in one array, which is made once enough of them have been taken to pay for it.
#[derive(Default)]
struct Whole {
    taken: AtomicUsize,
    values: OnceLock<Option<ArrayRef>>,
}

/// Reads all the partitions at once, charges them to `reservation`, and joins them in their order.
pub(crate) async fn collect<T: Send + 'static>(
    partitions: Vec<SendableRecordBatchStream>,
    reservation: &MemoryReservation,
    convert: impl Fn(RecordBatch) -> Result<T> + Copy + Send + 'static,
) -> Result<Vec<T>> {
    let account = Arc::new(Mutex::new((
        reservation.new_empty(),
        RecordBatchMemoryCounter::new(),
    )));
    let read = |mut partition: SendableRecordBatchStream| {
        let account = Arc::clone(&account);
        let task = SpawnedTask::spawn(async move {
            let mut parts = Vec::new();
            while let Some(batch) = partition.try_next().await? {
                {
                    let (reservation, counter) = &mut *account.lock();
                    reservation.try_grow(counter.count_batch(&batch))?;
                }
                parts.push(convert(batch)?);
            }
            Ok::<_, DataFusionError>(parts)
        });
        async {
            task.join_unwind()
                .await
                .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
        }
    };
    let partitions: Vec<Vec<_>> = try_join_all(partitions.into_iter().map(read)).await?;
    reservation.grow(account.lock().0.free());
    Ok(partitions.into_iter().flatten().collect())
}

/// Arrays of keys as one. Dictionaries are decoded, as their keys may not reach all the values of several.
pub(crate) fn concat_keys(arrays: &[&dyn Array]) -> Result<ArrayRef> {
    let Some(DataType::Dictionary(_, values)) = arrays.first().map(|first| first.data_type())
    else {
        return Ok(concat(arrays)?);
    };
    let plain = arrays
        .iter()
        .map(|array| cast(*array, values))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(concat(&Vec::from_iter(plain.iter().map(AsRef::as_ref)))?)
}

/// A batch, and a view of its last column.
pub(crate) fn view(batch: RecordBatch, metric: Metric) -> Result<(RecordBatch, VectorColumn)> {
    let vectors = VectorColumn::try_new(batch.column(batch.num_columns() - 1), metric)?;
    Ok((batch, vectors))
}

impl Table {
    /// As [`collect`], of batches whose last column is the vector.
    pub async fn collect(
        partitions: Vec<SendableRecordBatchStream>,
        metric: Metric,
        reservation: &MemoryReservation,
    ) -> Result<Self> {
        let parts = collect(partitions, reservation, move |batch| view(batch, metric));
        Ok(parts.await?.into_iter().collect())
    }

    /// The rows of tables that have one schema, end to end.
    pub fn joined<'a>(tables: impl Iterator<Item = &'a Self>) -> Self {
        let parts = tables.flat_map(|table| table.batches.iter().zip(&table.vectors));
        parts
            .map(|(batch, vectors)| (batch.clone(), vectors.clone()))
            .collect()
    }

    pub fn push(&mut self, (batch, vectors): (RecordBatch, VectorColumn)) {
        if batch.num_rows() > 0 {
            self.whole.clear();
            self.whole.resize_with(batch.num_columns(), Whole::default);
            self.ends.push(self.len() + batch.num_rows());
            self.vector_bytes += vectors.size();
            self.batches.push(batch);
            self.vectors.push(vectors);
        }
    }

    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn vector_bytes(&self) -> usize {
        self.vector_bytes
    }

    pub fn rows(&self) -> Rows<'_> {
        Rows::new(self.vectors.iter().map(VectorColumn::vectors))
    }

    /// Whether it is plain, without reading them, that all the vectors have one length.
    pub fn is_uniform(&self) -> bool {
        let dim = |column: &VectorColumn| column.vectors().as_dense().map(|(_, dim)| dim);
        self.vectors
            .iter()
            .all(|column| dim(column).is_some() && dim(column) == dim(&self.vectors[0]))
    }

    /// The batch that holds a row, and the row's index there.
    pub fn locate(&self, row: usize) -> (usize, usize) {
        let batch = self.ends.partition_point(|&end| end <= row);
        (
            batch,
            row + self.batches[batch].num_rows() - self.ends[batch],
        )
    }

    pub fn column(&self, index: usize) -> Vec<&dyn Array> {
        self.batches
            .iter()
            .map(|batch| batch.column(index).as_ref())
            .collect()
    }

    /// The values of these rows in a column of this type. A NULL row gives NULL.
    pub fn take(&self, index: usize, data_type: &DataType, rows: &UInt32Array) -> Result<ArrayRef> {
        if rows.null_count() == rows.len() {
            return Ok(new_null_array(data_type, rows.len()));
        }
        // Arrow's `take` ignores NULL indices for types that have no NULLs of their own, such as unions.
        let is_plain = rows.null_count() == 0
            || !(data_type.is_nested() || matches!(data_type, DataType::RunEndEncoded(..)));
        if let Some(whole) = self.whole(index, rows.len()).filter(|_| is_plain) {
            return Ok(take(whole, rows, None)?);
        }
        let locate =
            |row: Option<u32>| row.map_or((self.batches.len(), 0), |row| self.locate(row as usize));
        let null = (rows.null_count() > 0).then(|| new_null_array(data_type, 1));
        let mut arrays = self.column(index);
        arrays.extend(null.as_deref());
        Ok(interleave(
            &arrays,
            &Vec::from_iter(rows.iter().map(locate)),
        )?)
    }

    fn whole(&self, index: usize, wanted: usize) -> Option<&ArrayRef> {
        let (first, Whole { taken, values }) = (self.batches[0].column(index), &self.whole[index]);
        if self.batches.len() == 1 {
            return Some(first);
        }
        let pays = || {
            first.data_type().is_primitive()
                && (taken.fetch_add(wanted, Relaxed) + wanted) * SCATTER_COST >= self.len()
        };
        let make = || values.get_or_init(|| concat(&self.column(index)).ok());
        values.get().or_else(|| pays().then(make))?.as_ref()
    }
}

impl FromIterator<(RecordBatch, VectorColumn)> for Table {
    fn from_iter<I: IntoIterator<Item = (RecordBatch, VectorColumn)>>(parts: I) -> Self {
        let mut table = Self::default();
        parts.into_iter().for_each(|part| table.push(part));
        table
    }
}

impl Source for Table {
    fn vectors(&self) -> Vec<Vectors<'_>> {
        self.vectors.iter().map(VectorColumn::vectors).collect()
    }
}
