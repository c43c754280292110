//! The schema of a table that has several paths.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use datafusion::common::plan_datafusion_err;
use datafusion::datasource::listing::{ListingOptions, ListingTableUrl};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use futures::TryStreamExt;

/// DataFusion would infer the types from the first path alone, and lose values of the others.
pub async fn infer_schema(
    state: SessionState,
    listing: ListingOptions,
    urls: Vec<ListingTableUrl>,
) -> Result<SchemaRef> {
    let (mut whole, by_position) = (None, listing.format.get_ext() == "csv");
    for url in &urls {
        let store = state.runtime_env().object_store(url)?;
        let found = url.list_all_files(&state, &*store, &listing.file_extension);
        let mut files: Vec<_> = found.await?.try_collect().await?;
        files.retain(|file| file.size > 0);
        if !files.is_empty() {
            let own = listing.format.infer_schema(&state, &store, &files).await?;
            whole =
                Some(whole.map_or(Arc::clone(&own), |whole| widened(&whole, &own, by_position)));
        }
    }
    match (whole, urls.first()) {
        (Some(whole), _) => Ok(whole),
        (None, Some(first)) => listing.infer_schema(&state, first).await,
        (None, None) => Err(plan_datafusion_err!("no path was given")),
    }
}

/// A schema that also holds the values of `other`, if their types have one in common.
fn widened(schema: &SchemaRef, other: &Schema, by_position: bool) -> SchemaRef {
    let widen = |(place, field): (usize, &FieldRef)| {
        let twin = match by_position {
            true => other.fields().get(place),
            false => other.fields().find(field.name()).map(|found| found.1),
        };
        let types = [field, twin.unwrap_or(field)].map(|field| field.data_type());
        let text = types.into_iter().find(|given| given.is_string()).cloned();
        let common = text.or_else(|| comparison_coercion(types[0], types[1]));
        Field::clone(field)
            .with_data_type(common.unwrap_or_else(|| types[0].clone()))
            .with_nullable(field.is_nullable() || twin.is_none_or(|twin| twin.is_nullable()))
    };
    let is_new = |field: &&FieldRef| !by_position && schema.fields().find(field.name()).is_none();
    let added =
        (other.fields().iter().filter(is_new)).map(|field| Field::clone(field).with_nullable(true));
    let fields = Vec::from_iter(schema.fields().iter().enumerate().map(widen).chain(added));
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}
