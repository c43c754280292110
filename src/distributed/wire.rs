//! Large lists cross the network as plain ones.
//!
//! Arrow Flight 59 declares a `LargeList` column as a `List` but sends its 64-bit offsets, so the
//! receiver would read wrong values. A mark on the field tells it which lists to widen again.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::error::Result;

const MARK: &str = "datafusion-cuda.large";

pub(super) fn narrowed(schema: &Schema) -> SchemaRef {
    map_schema(schema, |mut field| {
        if let DataType::LargeList(item) = field.data_type().clone() {
            field.set_data_type(DataType::List(item));
            field.metadata_mut().insert(MARK.to_owned(), String::new());
        }
        field
    })
}

/// Undoes [`narrowed`].
pub(super) fn widen(batch: RecordBatch) -> Result<RecordBatch> {
    let schema = map_schema(batch.schema_ref(), |mut field| {
        if field.metadata_mut().remove(MARK).is_some()
            && let DataType::List(item) = field.data_type().clone()
        {
            field.set_data_type(DataType::LargeList(item));
        }
        field
    });
    convert(batch, &schema)
}

pub(super) fn convert(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    if batch.schema_ref() == schema {
        return Ok(batch);
    }
    let strict = CastOptions {
        safe: false,
        ..Default::default()
    };
    let columns = batch.columns().iter().zip(schema.fields());
    let columns =
        columns.map(|(column, field)| cast_with_options(column, field.data_type(), &strict));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_, _>>()?,
        &options,
    )?)
}

fn map_schema(schema: &Schema, change: fn(Field) -> Field) -> SchemaRef {
    let fields = Vec::from_iter(schema.fields().iter().map(|field| map_field(field, change)));
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

/// Changes a field and all those inside it.
fn map_field(field: &FieldRef, change: fn(Field) -> Field) -> FieldRef {
    use DataType::*;
    let inner = |field| map_field(field, change);
    let data_type = match field.data_type() {
        List(item) => List(inner(item)),
        LargeList(item) => LargeList(inner(item)),
        ListView(item) => ListView(inner(item)),
        LargeListView(item) => LargeListView(inner(item)),
        FixedSizeList(item, len) => FixedSizeList(inner(item), *len),
        Map(entries, is_sorted) => Map(inner(entries), *is_sorted),
        RunEndEncoded(ends, values) => RunEndEncoded(Arc::clone(ends), inner(values)),
        Struct(fields) => Struct(fields.iter().map(inner).collect()),
        Union(fields, mode) => Union(
            fields
                .iter()
                .map(|(id, field)| (id, inner(field)))
                .collect(),
            *mode,
        ),
        _ => return Arc::clone(field),
    };
    Arc::new(change(Field::clone(field).with_data_type(data_type)))
}
