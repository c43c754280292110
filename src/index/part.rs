//! One immutable run of an index's rows, with the segment that searches them, in memory and as files.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use datafusion::arrow::array::{AsArray, BinaryArray, RecordBatch, StringArray};
use datafusion::arrow::buffer::{Buffer, OffsetBuffer};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::index::{Arrays, Segment};
use futures::future::try_join_all;
use parking_lot::Mutex;

use super::definition::Definition;
use super::factory::FORMAT;
use super::storage::manifest::SegmentFiles;
use super::storage::{Commit, Storage};
use crate::execution::{blocking, failure};
use crate::table::Table;
use crate::vector::VectorColumn;

/// Larger batches are sliced, and those under an eighth of this are joined.
const BATCH_ROWS: usize = 8192;
/// Small batches are joined only up to this many bytes, far below where their offsets would overflow.
const JOINED_BYTES: usize = 256 << 20;
/// A segment's arrays are stored in pieces of this size.
const PIECE_BYTES: usize = 16 << 20;

static ARRAYS: LazyLock<SchemaRef> = LazyLock::new(|| {
    let name = Field::new("name", DataType::Utf8, false);
    Arc::new(Schema::new(vec![
        name,
        Field::new("piece", DataType::Binary, false),
    ]))
});

pub(crate) struct Part {
    /// Unique in the process. With a row's number, it names the row for `DELETE` and `UPDATE`.
    pub serial: u32,
    pub table: Arc<Table>,
    pub segment: Segment,
    invalid_rows: OnceLock<Vec<usize>>,
}

impl Part {
    pub fn build(job: &Job, definition: &Definition, batches: Vec<RecordBatch>) -> Result<Self> {
        let table = table(definition, even_out(batches)?)?;
        let algorithm = definition
            .algorithm
            .for_keeping(definition.metric, table.len());
        let segment = Segment::build(job, table.clone(), definition.metric, algorithm);
        Ok(Self::new(table, segment.map_err(failure(FORMAT))?))
    }

    fn new(table: Arc<Table>, segment: Segment) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        Self {
            serial: SERIAL.fetch_add(1, Relaxed),
            table,
            segment,
            invalid_rows: OnceLock::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The rows whose vectors are invalid, in order.
    pub fn invalid_rows(&self) -> &[usize] {
        self.invalid_rows.get_or_init(|| {
            let (rows, metric) = (self.table.rows(), self.segment.metric());
            let invalid = (0..rows.len()).filter(|&row| !metric.is_valid(rows.row(row)));
            invalid.take(self.segment.info().invalid_rows).collect()
        })
    }

    pub async fn write(
        self: &Arc<Self>,
        definition: &Definition,
        commit: &Commit<'_>,
    ) -> Result<SegmentFiles> {
        let rows = commit.write(Arc::clone(&definition.schema), self.table.batches.clone());
        let rows = rows.await?;
        let mut pieces = Vec::new();
        for (name, bytes) in self.segment.arrays() {
            let bytes = Buffer::from_vec(bytes);
            for start in (0..bytes.len().max(1)).step_by(PIECE_BYTES) {
                let len = PIECE_BYTES.min(bytes.len() - start);
                let (ends, piece) = (
                    OffsetBuffer::from_lengths([len]),
                    bytes.slice_with_length(start, len),
                );
                let name = Arc::new(StringArray::from_iter_values([&name]));
                let piece = Arc::new(BinaryArray::new(ends, piece, None));
                pieces.push(RecordBatch::try_new(
                    Arc::clone(&ARRAYS),
                    vec![name, piece],
                )?);
            }
        }
        let arrays = match pieces.is_empty() {
            true => Vec::new(),
            false => commit.write(Arc::clone(&ARRAYS), pieces).await?,
        };
        let files = SegmentFiles { rows, arrays };
        *slot(definition, commit.storage, &files).await?.lock().await = Arc::downgrade(self);
        Ok(files)
    }

    /// Reads a part, unless the process already has it from the same files: sessions share its memory, on both devices.
    pub async fn open(
        definition: &Arc<Definition>,
        storage: &Storage,
        files: &SegmentFiles,
    ) -> Result<Arc<Self>> {
        let slot = slot(definition, storage, files).await?;
        let mut known = slot.lock().await;
        if let Some(part) = known.upgrade() {
            return Ok(part);
        }
        let part = Arc::new(Self::read(definition, storage, files).await?);
        *known = Arc::downgrade(&part);
        Ok(part)
    }

    async fn read(
        definition: &Arc<Definition>,
        storage: &Storage,
        files: &SegmentFiles,
    ) -> Result<Self> {
        let batches = storage.read_all(&files.rows, &definition.schema).await?;
        let pieces = storage.read_all(&files.arrays, &ARRAYS).await?;
        let definition = Arc::clone(definition);
        let open = move || {
            let mut arrays = Arrays::new();
            for batch in pieces {
                let names = batch.column(0).as_string::<i32>().iter().flatten();
                for (name, piece) in names.zip(batch.column(1).as_binary::<i32>().iter().flatten())
                {
                    arrays
                        .entry(name.to_owned())
                        .or_default()
                        .extend_from_slice(piece);
                }
            }
            let table = table(&definition, batches)?;
            let segment = Segment::open(table.clone(), definition.metric, &arrays);
            Ok(segment.map(|segment| Self::new(table, segment)))
        };
        let suspect = files.arrays.first().unwrap_or(&files.rows[0]);
        blocking(open)
            .await?
            .map_err(|cause| storage.damaged(suspect, cause))
    }
}

type Slot = Arc<tokio::sync::Mutex<Weak<Part>>>;

/// Where the process keeps the part that these files hold, for as long as they stay unchanged.
async fn slot(definition: &Definition, storage: &Storage, files: &SegmentFiles) -> Result<Slot> {
    static SLOTS: LazyLock<Mutex<HashMap<String, Slot>>> = LazyLock::new(Mutex::default);
    let stamps: Vec<_> = files.iter().map(|file| storage.stamp(file)).collect();
    let stamps = try_join_all(stamps).await?;
    let key = format!(
        "{:?}",
        (&definition.properties, &definition.schema, files, stamps)
    );
    let mut slots = SLOTS.lock();
    let is_empty = |slot: &Slot| slot.try_lock().is_ok_and(|part| part.strong_count() == 0);
    slots.retain(|_, slot| Arc::strong_count(slot) > 1 || !is_empty(slot));
    Ok(Arc::clone(slots.entry(key).or_default()))
}

fn table(definition: &Definition, batches: Vec<RecordBatch>) -> Result<Arc<Table>> {
    let mut table = Table::default();
    for batch in batches {
        let vectors = VectorColumn::try_new(batch.column(definition.vector), definition.metric)?;
        table.push((batch, vectors));
    }
    Ok(Arc::new(table))
}

/// The same rows in batches of a good size. Only those of small batches are copied.
fn even_out(batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
    let (mut even, mut small) = (Vec::new(), Vec::new());
    let join = |small: &mut Vec<RecordBatch>, even: &mut Vec<RecordBatch>| {
        // Dictionaries whose values together outnumber their keys cannot be joined, and need not be.
        match small
            .first()
            .filter(|_| small.len() > 1)
            .map(|first| concat_batches(first.schema_ref(), &*small))
        {
            Some(Ok(joined)) => even.push(joined),
            _ => even.append(small),
        }
        small.clear();
    };
    let (mut rows, mut bytes) = (0, 0);
    for batch in batches {
        let is_small = batch.num_rows() < BATCH_ROWS / 8;
        if !is_small || rows >= BATCH_ROWS || bytes >= JOINED_BYTES {
            join(&mut small, &mut even);
            (rows, bytes) = (0, 0);
        }
        if is_small {
            (rows, bytes) = (rows + batch.num_rows(), bytes + size(&batch)?);
            small.push(batch);
        } else {
            let starts = (0..batch.num_rows()).step_by(BATCH_ROWS);
            even.extend(
                starts.map(|start| batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start))),
            );
        }
    }
    join(&mut small, &mut even);
    Ok(even)
}

/// The bytes of a batch's own rows, where it is a slice of a larger one.
pub(super) fn size(batch: &RecordBatch) -> Result<usize> {
    let columns = batch.columns().iter();
    columns
        .map(|column| Ok(column.to_data().get_slice_memory_size()?))
        .sum()
}
