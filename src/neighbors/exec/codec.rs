//! The join in a serialised plan.

use std::sync::Arc;

use datafusion::common::not_impl_err;
use datafusion::common::utils::take_function_args;
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Base, Condition, KnnJoinExec, Spec};
use crate::codec::{BoundExprs, Portable};

impl Portable for KnnJoinExec {
    type Spec = Spec;

    fn spec(&self) -> Result<impl Serialize> {
        match self.base {
            Base::Plan(_) => Ok(&*self.spec),
            Base::Index(_) => not_impl_err!("a search of an index cannot be serialised"),
        }
    }

    fn from_spec(spec: Spec, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Self> {
        let [queries, base] = take_function_args(Self::static_name(), inputs)?;
        Ok(Self::new(queries, Base::Plan(base), Arc::new(spec)))
    }
}

impl Serialize for Condition {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let predicate = BoundExprs(vec![Arc::clone(&self.predicate)], Arc::clone(&self.schema));
        (predicate, &self.columns).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Condition {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (BoundExprs(mut exprs, schema), columns) = Deserialize::deserialize(deserializer)?;
        Ok(Self {
            predicate: exprs
                .pop()
                .ok_or_else(|| de::Error::missing_field("predicate"))?,
            columns,
            schema,
        })
    }
}
