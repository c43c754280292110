//! The codec for logical plans.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::file_format::FileFormatFactory;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{
    AggregateUDF, Extension, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF,
};
use datafusion_proto::logical_plan::{DefaultLogicalExtensionCodec, LogicalExtensionCodec};

use super::fields::reading;
use super::registry::REGISTRY;

/// Writes and reads the extension's nodes, tables and functions in `datafusion-proto` logical plans.
///
/// Both sides must run the same release, and the reader needs the extension to run the plan.
#[derive(Debug, Clone)]
pub struct LogicalCodec(Arc<dyn LogicalExtensionCodec>);

impl LogicalCodec {
    /// A codec that leaves whatever is not the extension's to `others`.
    pub fn wrapping(others: Arc<dyn LogicalExtensionCodec>) -> Self {
        Self(others)
    }
}

impl Default for LogicalCodec {
    fn default() -> Self {
        Self(Arc::new(DefaultLogicalExtensionCodec {}))
    }
}

impl LogicalExtensionCodec for LogicalCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[LogicalPlan],
        context: &TaskContext,
    ) -> Result<Extension> {
        match reading(context, || REGISTRY.nodes.decode(bytes, inputs.to_vec())) {
            Some(node) => Ok(Extension {
                node: Arc::new(node?),
            }),
            None => self.0.try_decode(bytes, inputs, context),
        }
    }

    fn try_encode(&self, extension: &Extension, buffer: &mut Vec<u8>) -> Result<()> {
        let node = extension.node.as_any().downcast_ref();
        let ours = node.and_then(|node| REGISTRY.nodes.encode(node, buffer));
        ours.unwrap_or_else(|| self.0.try_encode(extension, buffer))
    }

    fn try_decode_table_provider(
        &self,
        bytes: &[u8],
        name: &TableReference,
        schema: SchemaRef,
        context: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        reading(context, || REGISTRY.tables.decode(bytes, ())).unwrap_or_else(|| {
            self.0
                .try_decode_table_provider(bytes, name, schema, context)
        })
    }

    fn try_encode_table_provider(
        &self,
        name: &TableReference,
        table: Arc<dyn TableProvider>,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        let ours = REGISTRY.tables.encode(&*table, buffer);
        ours.unwrap_or_else(|| self.0.try_encode_table_provider(name, table, buffer))
    }

    fn try_decode_file_format(
        &self,
        bytes: &[u8],
        context: &TaskContext,
    ) -> Result<Arc<dyn FileFormatFactory>> {
        self.0.try_decode_file_format(bytes, context)
    }

    fn try_encode_file_format(
        &self,
        buffer: &mut Vec<u8>,
        format: Arc<dyn FileFormatFactory>,
    ) -> Result<()> {
        self.0.try_encode_file_format(buffer, format)
    }

    super::function_methods!();
}
