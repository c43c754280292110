//! A stored index in a serialised plan: its address, from which the reader opens the same version.

use std::sync::Arc;
use std::time::Duration;

use datafusion::catalog::TableProvider;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::current::Index;
use super::scan::IndexScanExec;
use super::snapshot::Snapshot;
use super::{IndexBase, IndexTable};
use crate::codec::{BoundExprs, EncodedSchema, Portable, Registry, reader};

const CHANGES_STAY: &str = "a plan that changes an index runs only in its own session";

pub(crate) fn codecs(registry: &mut Registry) {
    registry.table::<IndexTable>();
    registry.plan::<IndexScanExec>();
}

impl Serialize for Snapshot {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let in_memory = || {
            ser::Error::custom(format!(
                "{} is in this process's memory",
                self.definition.location
            ))
        };
        let schema = EncodedSchema(Arc::clone(&self.definition.schema));
        (self.address().ok_or_else(in_memory)?, schema).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Snapshot {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (address, EncodedSchema(schema)) = Deserialize::deserialize(deserializer)?;
        Self::at(&reader().runtime_env(), address, schema).map_err(de::Error::custom)
    }
}

impl Serialize for IndexTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.schema() != self.index.definition.schema {
            return Err(ser::Error::custom(CHANGES_STAY));
        }
        (&*self.index.current(), self.index.refresh_interval).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for IndexTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (snapshot, refresh_interval): (Snapshot, Duration) =
            Deserialize::deserialize(deserializer)?;
        Ok(Self::new(Arc::new(Index::new(snapshot, refresh_interval))))
    }
}

impl Serialize for IndexBase {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let exprs = self.columns.iter().chain(&self.filter).cloned().collect();
        let exprs = BoundExprs(exprs, Arc::clone(&self.snapshot.definition.schema));
        (&*self.snapshot, exprs, self.filter.is_some()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for IndexBase {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (snapshot, BoundExprs(mut columns, _), is_filtered) =
            Deserialize::deserialize(deserializer)?;
        Ok(Self {
            snapshot: Arc::new(snapshot),
            filter: columns.pop_if(|_| is_filtered),
            columns,
        })
    }
}

impl IndexScanExec {
    /// Whether another process could run it.
    pub fn is_portable(&self) -> bool {
        let width = self.snapshot.definition.schema.fields().len();
        self.snapshot.manifest.is_some() && !self.columns.contains(&width)
    }
}

impl Portable for IndexScanExec {
    type Spec = (Snapshot, Vec<usize>, usize);

    fn spec(&self) -> Result<impl Serialize> {
        if self.snapshot.manifest.is_some() && !self.is_portable() {
            return exec_err!("{CHANGES_STAY}");
        }
        Ok((
            &*self.snapshot,
            &self.columns,
            self.properties().partitioning.partition_count(),
        ))
    }

    fn from_spec(
        (snapshot, columns, partitions): Self::Spec,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Self> {
        Self::try_new(Arc::new(snapshot), columns, partitions)
    }
}
