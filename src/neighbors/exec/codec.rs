//! The join in a serialised plan.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Condition, KnnJoinExec, Spec};
use crate::codec::{BoundExprs, Portable};

impl Portable for KnnJoinExec {
    type Spec = Spec;

    fn spec(&self) -> Result<impl Serialize> {
        Ok(&*self.spec)
    }

    fn from_spec(spec: Spec, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Self> {
        Self::try_new(inputs, Arc::new(spec))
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
