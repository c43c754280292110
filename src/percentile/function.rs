//! The aggregate functions.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::plan_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Documentation, GroupsAccumulator, Signature,
    Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::digest::Retention;

use super::accumulator::DigestAccumulator;
use super::call::{Call, Kind, state_type};
use super::documentation;
use super::groups::DigestGroups;
use super::window::frame_accumulator;
use crate::config::Settings;
use crate::execution::constant;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct DigestAggregate {
    pub kind: Kind,
    /// A UDAF sees no configuration, so a rule puts it here.
    pub settings: Option<Settings>,
    /// DataFusion's own function, if this stands in for one. It lends its name and signature, so
    /// that nothing else in the plan changes.
    #[cfg_attr(feature = "proto", serde(with = "crate::codec::stock_aggregate"))]
    pub replaces: Option<Arc<AggregateUDF>>,
    /// `WITHIN GROUP (ORDER BY x DESC)`.
    pub descending: bool,
    #[cfg_attr(
        feature = "proto",
        serde(skip, default = "crate::codec::own_signature")
    )]
    signature: Signature,
}

impl DigestAggregate {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            settings: None,
            replaces: None,
            descending: false,
            signature: Signature::user_defined(Volatility::Immutable),
        }
    }

    pub fn of(function: &AggregateUDF) -> Option<&Self> {
        function.inner().downcast_ref()
    }

    pub fn call(&self, first: &DataType, arguments: &[Arc<dyn PhysicalExpr>]) -> Result<Call> {
        let evaluate = |argument| constant(argument)?.ok_or_else(|| self.not_constant(argument));
        let constants = arguments.iter().skip(self.kind.columns()).map(evaluate);
        Call::new(
            self.kind,
            first,
            &constants.collect::<Result<Vec<_>>>()?,
            self.descending,
        )
    }

    pub fn not_constant(&self, argument: impl std::fmt::Display) -> DataFusionError {
        plan_datafusion_err!(
            "{} needs a constant where it was given {argument}. For a p that varies by row, \
             use tdigest_percentile(tdigest(x), p)",
            self.kind.syntax()
        )
    }

    pub fn job(&self) -> Job {
        self.settings.clone().unwrap_or_default().job()
    }

    fn call_of(&self, arguments: &AccumulatorArgs) -> Result<Call> {
        self.call(arguments.expr_fields[0].data_type(), arguments.exprs)
    }
}

impl AggregateUDFImpl for DigestAggregate {
    fn name(&self) -> &str {
        self.replaces
            .as_ref()
            .map_or(self.kind.name(), |own| own.name())
    }

    fn signature(&self) -> &Signature {
        self.replaces
            .as_ref()
            .map_or(&self.signature, |own| own.signature())
    }

    fn supports_within_group_clause(&self) -> bool {
        self.replaces
            .as_ref()
            .is_some_and(|own| own.supports_within_group_clause())
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        // DataFusion buries an error from here in a list of signatures, so `return_type` gives it.
        Ok(self.kind.coerce(types).unwrap_or_else(|_| types.to_vec()))
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.kind.return_type(types)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let name = format_state_name(arguments.name, "digest");
        Ok(vec![Field::new(name, state_type(), true).into()])
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let call = self.call_of(&arguments)?;
        Ok(match arguments.is_distinct {
            true => frame_accumulator(call, Retention::Distinct),
            false => Box::new(DigestAccumulator::new(call, self.job())),
        })
    }

    fn create_sliding_accumulator(
        &self,
        arguments: AccumulatorArgs,
    ) -> Result<Box<dyn Accumulator>> {
        let retention = if arguments.is_distinct {
            Retention::Distinct
        } else {
            Retention::All
        };
        Ok(frame_accumulator(self.call_of(&arguments)?, retention))
    }

    fn groups_accumulator_supported(&self, arguments: AccumulatorArgs) -> bool {
        !arguments.is_distinct
    }

    fn create_groups_accumulator(
        &self,
        arguments: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(DigestGroups::new(
            self.call_of(&arguments)?,
            self.job(),
            true,
        )))
    }

    fn documentation(&self) -> Option<&Documentation> {
        documentation::aggregate(self.kind)
    }
}
