//! The join in a serialised plan.

use std::sync::Arc;

use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Base, Condition, KnnJoinExec, Spec};
use crate::codec::{BoundExprs, Portable};
use crate::index::IndexBase;

impl Portable for KnnJoinExec {
    type Spec = (Spec, Option<IndexBase>);

    fn spec(&self) -> Result<impl Serialize> {
        let index = match &self.base {
            Base::Plan(_) => None,
            Base::Index(index) => Some(index),
        };
        Ok((&*self.spec, index))
    }

    fn from_spec(
        (spec, index): Self::Spec,
        mut inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Self> {
        let base = index
            .map(Base::Index)
            .or_else(|| inputs.pop().map(Base::Plan));
        match (&inputs[..], base) {
            ([queries], Some(base)) => Ok(Self::new(Arc::clone(queries), base, Arc::new(spec))),
            _ => exec_err!("cannot decode a plan: a join lacks an input"),
        }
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
