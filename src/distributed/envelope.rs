//! A task's plan on its way to a worker.
//!
//! The library never asks a user's codec to write a function, so ours would lose their settings. We
//! write the plan ourselves, and it travels as one operator that the worker's codec opens.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{exec_datafusion_err, internal_err, not_impl_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{DistributedCodec, DistributedLeafExec, NetworkBoundaryExt};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr_with_converter;
use datafusion_proto::physical_plan::{
    DeduplicatingProtoConverter, PhysicalExtensionCodec, PhysicalPlanDecodeContext,
    PhysicalPlanNodeExt, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::{PhysicalExprNode, PhysicalPlanNode};
use prost::Message;
use prost::bytes::Bytes;

use super::lossy::is_lossy;
use super::placement::memory_bytes;
use super::{Plan, watched};
use crate::codec::{PhysicalCodec, bind_subqueries, reading};
use crate::percentile::exec::PercentileExec;

/// The most that a task is sent of tables in memory, since its plan is one message.
const MOST_MEMORY_BYTES: usize = 1 << 30;

#[derive(Debug)]
pub(super) struct Envelope {
    contents: Contents,
    properties: Arc<PlanProperties>,
}

#[derive(Message)]
struct Contents {
    #[prost(bytes = "bytes", tag = 1)]
    plan: Bytes,
    /// The operators, counted from the top, that were written as DataFusion's partial aggregate.
    #[prost(uint32, repeated, tag = 2)]
    percentiles: Vec<u32>,
}

impl Envelope {
    pub fn seal(plan: &Plan, config: &SessionConfig) -> Result<Self> {
        let (mut places, mut percentiles) = (0.., Vec::new());
        plan.apply(|node| {
            percentiles.extend(places.next().filter(|_| node.is::<PercentileExec>()));
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(Self {
            contents: Contents {
                plan: write(Arc::clone(plan), config)?,
                percentiles,
            },
            properties: Arc::clone(plan.properties()),
        })
    }
}

fn open(contents: &Contents, context: &TaskContext) -> Result<Plan> {
    let (codec, converter) = (
        codec(context.session_config()),
        DeduplicatingProtoConverter {},
    );
    let read = || {
        physical_plan_from_bytes_with_proto_converter(&contents.plan, context, &codec, &converter)
    };
    let mut places = 0..;
    let restore = |node: Plan| match places
        .next()
        .is_some_and(|place| contents.percentiles.contains(&place))
    {
        true => PercentileExec::in_place_of(node).map(Transformed::yes),
        false => Ok(Transformed::no(node)),
    };
    watched::watch(reading(context, read)?.transform_down(restore).data()?)
}

/// Whether the tasks of a stage could be sealed. It tries the first, less the rows that it holds.
pub(super) fn can_send(stage: &Plan, config: &SessionConfig) -> bool {
    let mut held = 0;
    let lighten = |node: Plan| {
        let variants = node
            .downcast_ref::<DistributedLeafExec>()
            .map(DistributedLeafExec::variants);
        let node = variants.and_then(<[_]>::first).cloned().unwrap_or(node);
        let bytes = memory_bytes(&node);
        held += bytes;
        if bytes == 0 && !node.is_network_boundary() {
            return Ok(Transformed::yes(node));
        }
        let partitions = node.output_partitioning().partition_count();
        Ok(Transformed::yes(
            Arc::new(EmptyExec::new(node.schema()).with_partitions(partitions)) as Plan,
        ))
    };
    let light = Arc::clone(stage).transform_down(lighten).data();
    let is_faithful = |plan: &Plan| plan.exists(|node| Ok(is_lossy(node))).is_ok_and(|any| !any);
    let written = light
        .ok()
        .filter(is_faithful)
        .and_then(|plan| write(plan, config).ok());
    // Protobuf reads messages only to a certain depth.
    held <= MOST_MEMORY_BYTES
        && written.is_some_and(|bytes| PhysicalPlanNode::decode(bytes).is_ok())
}

fn codec(config: &SessionConfig) -> PhysicalCodec {
    PhysicalCodec::wrapping(Arc::new(DistributedCodec::new_combined_with_user(config)))
}

fn write(plan: Plan, config: &SessionConfig) -> Result<Bytes> {
    physical_plan_to_bytes_with_proto_converter(plan, &codec(config), &Writer)
}

/// Writes a scalar subquery as its value. It has one by the time that a task is sent.
struct Writer;

impl PhysicalProtoConverterExtension for Writer {
    fn execution_plan_to_proto(
        &self,
        plan: &Plan,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalPlanNode> {
        PhysicalPlanNode::try_from_physical_plan_with_converter(Arc::clone(plan), codec, self)
    }

    fn physical_expr_to_proto(
        &self,
        expr: &Arc<dyn PhysicalExpr>,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        let expr = match expr.is::<ScalarSubqueryExpr>() {
            true => bind_subqueries(expr)?,
            false => Arc::clone(expr),
        };
        serialize_physical_expr_with_converter(&expr, codec, self)
    }

    fn proto_to_execution_plan(
        &self,
        _: &PhysicalPlanNode,
        _: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Plan> {
        internal_err!("this converter only writes")
    }

    fn proto_to_physical_expr(
        &self,
        _: &PhysicalExprNode,
        _: &Schema,
        _: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        internal_err!("this converter only writes")
    }
}

#[derive(Debug)]
pub(super) struct EnvelopeCodec;

impl PhysicalExtensionCodec for EnvelopeCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Plan],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let contents = Contents::decode(bytes)
            .map_err(|error| exec_datafusion_err!("cannot decode a task: {error}"))?;
        open(&contents, context)
    }

    fn try_encode(
        &self,
        plan: Plan,
        buffer: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(envelope) = plan.downcast_ref::<Envelope>() else {
            return not_impl_err!("there is no codec for {}", plan.name());
        };
        buffer.append(&mut envelope.contents.encode_to_vec());
        Ok(())
    }
}

impl DisplayAs for Envelope {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Envelope {
    super::plain_operator_methods!();

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("an envelope is opened, not executed")
    }
}
