//! Batches as files in Arrow's streaming format.

use std::sync::Arc;

use arrow_select::dictionary::garbage_collect_any_dictionary;
use datafusion::arrow::array::{
    ArrayData, ArrayRef, AsArray, RecordBatch, UInt64Array, make_array,
};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::compute::take;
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
        let columns = batch.columns().iter().map(compacted);
        let columns = columns.collect::<Result<_, _>>()?;
        writer.write(&RecordBatch::try_new(batch.schema(), columns)?)?;
    }
    writer.into_inner()
}

/// Views and dictionaries are written with all the values that they once shared, deleted rows' included.
fn compacted(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let own = match column.data_type() {
        DataType::Utf8View => return Ok(Arc::new(column.as_string_view().gc())),
        DataType::BinaryView => return Ok(Arc::new(column.as_binary_view().gc())),
        DataType::Dictionary(..) => garbage_collect_any_dictionary(column.as_any_dictionary())?,
        _ if !shares_values(&column.to_data()) => return Ok(Arc::clone(column)),
        _ => take(
            column,
            &UInt64Array::from_iter_values(0..column.len() as u64),
            None,
        )?,
    };
    let own = own.to_data();
    let child = |child: &ArrayData| Ok(compacted(&make_array(child.clone()))?.to_data());
    let children = own
        .child_data()
        .iter()
        .map(child)
        .collect::<Result<_, ArrowError>>()?;
    Ok(make_array(own.into_builder().child_data(children).build()?))
}

fn shares_values(data: &ArrayData) -> bool {
    use DataType::{BinaryView, Dictionary, Utf8View};
    matches!(data.data_type(), Utf8View | BinaryView | Dictionary(..))
        || data.child_data().iter().any(shares_values)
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
