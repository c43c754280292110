//! `datafusion-proto` codecs for the extension's functions and plan nodes.
//!
//! Each capability lists its types in a [`Registry`]. What they hold is written by serde, with the
//! helpers of [`fields`] for DataFusion's own types.

mod fields;
mod logical;
mod physical;
mod registry;

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use fields::{
    BoundExprs, EncodedSchema, exprs, own_signature, reader, schema, sort_options, stock_aggregate,
};
#[cfg(feature = "distributed")]
pub(crate) use fields::{bind_subqueries, reading};
pub use logical::LogicalCodec;
pub use physical::PhysicalCodec;
pub(crate) use registry::Registry;

/// An operator that can be rebuilt from its inputs and some plain data.
pub(crate) trait Portable: ExecutionPlan + Sized {
    type Spec: DeserializeOwned;

    /// Something that serde writes as it would a `Spec`.
    fn spec(&self) -> Result<impl Serialize>;

    fn from_spec(spec: Self::Spec, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Self>;
}

fn list_all(registry: &mut Registry) {
    crate::status::codecs(registry);
    crate::percentile::codecs(registry);
    crate::distance::codecs(registry);
    crate::neighbors::codecs(registry);
    crate::index::codec::codecs(registry);
    crate::graph::codecs(registry);
    crate::boosting::codecs(registry);
    #[cfg(feature = "distributed")]
    crate::distributed::codecs(registry);
}

/// The methods for functions, which both of DataFusion's traits declare alike.
macro_rules! function_methods {
    () => {
        fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
            let ours = REGISTRY.scalars.decode(bytes, ());
            ours.unwrap_or_else(|| self.0.try_decode_udf(name, bytes))
        }

        fn try_encode_udf(&self, function: &ScalarUDF, buffer: &mut Vec<u8>) -> Result<()> {
            let ours = REGISTRY.scalars.encode(function, buffer);
            ours.unwrap_or_else(|| self.0.try_encode_udf(function, buffer))
        }

        fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
            let ours = REGISTRY.aggregates.decode(bytes, ());
            ours.unwrap_or_else(|| self.0.try_decode_udaf(name, bytes))
        }

        fn try_encode_udaf(&self, function: &AggregateUDF, buffer: &mut Vec<u8>) -> Result<()> {
            let ours = REGISTRY.aggregates.encode(function, buffer);
            ours.unwrap_or_else(|| self.0.try_encode_udaf(function, buffer))
        }

        fn try_decode_udwf(&self, name: &str, bytes: &[u8]) -> Result<Arc<WindowUDF>> {
            self.0.try_decode_udwf(name, bytes)
        }

        fn try_encode_udwf(&self, function: &WindowUDF, buffer: &mut Vec<u8>) -> Result<()> {
            self.0.try_encode_udwf(function, buffer)
        }

        fn try_decode_higher_order_function(
            &self,
            name: &str,
            bytes: &[u8],
        ) -> Result<Arc<HigherOrderUDF>> {
            self.0.try_decode_higher_order_function(name, bytes)
        }

        fn try_encode_higher_order_function(
            &self,
            function: &HigherOrderUDF,
            buffer: &mut Vec<u8>,
        ) -> Result<()> {
            self.0.try_encode_higher_order_function(function, buffer)
        }
    };
}
use function_methods;
