//! Percentiles and t-digests.
//!
//! The aggregates are ordinary UDAFs, which work in any plan. Where it can, a rule replaces
//! DataFusion's partial aggregate with [`exec::PercentileExec`], which feeds the same engine
//! without exchanging rows between partitions.

mod accumulator;
mod call;
mod documentation;
pub(crate) mod exec;
mod function;
mod groups;
mod input;
mod rewrite;
mod scalar;
mod stored;
mod value;
mod window;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

use self::call::Kind;
use self::function::DigestAggregate;
pub(crate) use self::rewrite::within_pool;
use self::scalar::{DigestFunction, Reading};

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    let aggregate = |kind| Arc::new(AggregateUDF::from(DigestAggregate::new(kind)));
    let aggregates = builder.aggregate_functions().get_or_insert_default();
    aggregates.extend(Kind::REGISTERED.map(aggregate));
    let scalar = |reading| Arc::new(ScalarUDF::from(DigestFunction::new(reading)));
    let scalars = builder.scalar_functions().get_or_insert_default();
    scalars.extend(Reading::ALL.map(scalar));
    let rules = builder.optimizer_rules().get_or_insert_default();
    rules.push(Arc::new(rewrite::ConfigurePercentiles));
    let rules = builder.physical_optimizer_rules().get_or_insert_default();
    rules.push(Arc::new(exec::UsePercentileExec));
}

#[cfg(feature = "proto")]
pub(crate) fn codecs(registry: &mut crate::codec::Registry) {
    registry.aggregate::<DigestAggregate>();
}
