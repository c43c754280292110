//! Batches as files in Arrow's streaming format.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::StreamWriter;

/// A file ends with the batch that takes it past this. So it is one request, and several go at once.
const FILE_BYTES: usize = 64 << 20;

/// One file, of as many of the batches as fit.
pub(super) fn encode(
    schema: &Schema,
    batches: &mut impl Iterator<Item = RecordBatch>,
) -> Result<Vec<u8>, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::new(), schema)?;
    while writer.get_ref().len() < FILE_BYTES
        && let Some(batch) = batches.next()
    {
        let columns = batch.columns().iter().map(without_unused_text).collect();
        writer.write(&RecordBatch::try_new(batch.schema(), columns)?)?;
    }
    writer.into_inner()
}

/// A slice of a view array is written with the text of the whole, deleted rows included.
fn without_unused_text(column: &ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        _ => Arc::clone(column),
    }
}

/// The batches share the file's memory. Unlike Arrow's readers, its decoder never allocates what a header asks for.
pub(super) fn decode(mut file: Buffer) -> Result<(SchemaRef, Vec<RecordBatch>), ArrowError> {
    let (mut decoder, mut batches) = (StreamDecoder::new(), Vec::new());
    while let Some(batch) = decoder.decode(&mut file)? {
        batches.push(batch);
    }
    decoder.finish()?;
    let schema = decoder.schema();
    let schema = schema.ok_or_else(|| ArrowError::IpcError("there is no schema".into()))?;
    Ok((schema, batches))
}
