//! The codec for execution plans.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, WindowUDF};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr_common::physical_expr::proto_decode::PhysicalExprDecodeCtx;
use datafusion::physical_expr_common::physical_expr::proto_encode::PhysicalExprEncodeCtx;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::{
    DefaultPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalProtoConverterExtension,
};

use super::fields::reading;
use super::registry::REGISTRY;

/// Writes and reads the extension's operators and functions in `datafusion-proto` execution plans.
///
/// Both sides must run the same release. A plan keeps the `cuda.*` settings that it was made under,
/// but for those that were `auto`, where the reader's own hold.
#[derive(Debug, Clone)]
pub struct PhysicalCodec(Arc<dyn PhysicalExtensionCodec>);

impl PhysicalCodec {
    /// A codec that leaves whatever is not the extension's to `others`.
    pub fn wrapping(others: Arc<dyn PhysicalExtensionCodec>) -> Self {
        Self(others)
    }
}

impl Default for PhysicalCodec {
    fn default() -> Self {
        Self(Arc::new(DefaultPhysicalExtensionCodec {}))
    }
}

impl PhysicalExtensionCodec for PhysicalCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        reading(context, || REGISTRY.plans.decode(bytes, inputs.to_vec()))
            .unwrap_or_else(|| self.0.try_decode(bytes, inputs, context, converter))
    }

    fn try_encode(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        buffer: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let ours = REGISTRY.plans.encode(&*plan, buffer);
        ours.unwrap_or_else(|| self.0.try_encode(plan, buffer, converter))
    }

    fn try_decode_expr(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn PhysicalExpr>],
        context: &PhysicalExprDecodeCtx<'_>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        self.0.try_decode_expr(bytes, inputs, context)
    }

    fn try_encode_expr(
        &self,
        expr: &Arc<dyn PhysicalExpr>,
        buffer: &mut Vec<u8>,
        context: &PhysicalExprEncodeCtx<'_>,
    ) -> Result<()> {
        self.0.try_encode_expr(expr, buffer, context)
    }

    super::function_methods!();
}
