//! What an index is, apart from its rows.

use std::time::Duration;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::Algorithm;

use super::factory::FORMAT;
use super::storage::Storage;
use super::storage::manifest::Properties;
use crate::vector::check_type;

#[derive(Debug)]
pub(crate) struct Definition {
    pub location: String,
    /// Absent for an index in memory.
    pub storage: Option<Storage>,
    pub properties: Properties,
    pub schema: SchemaRef,
    /// The column that is searched.
    pub vector: usize,
    pub metric: Metric,
    pub algorithm: Algorithm,
}

impl Definition {
    /// Checks the properties, whether a statement gave them or a manifest.
    pub fn new(location: String, properties: Properties, schema: SchemaRef) -> Result<Self> {
        let Ok(vector) = schema.index_of(&properties.vector) else {
            let names: Vec<_> = schema
                .fields()
                .iter()
                .map(|field| &**field.name())
                .collect();
            return plan_err!(
                "{FORMAT} has no column '{}' to take as its vector: its columns are {}",
                properties.vector,
                names.join(", ")
            );
        };
        let order = |p: &String| {
            let refusal = |_| plan_datafusion_err!("{FORMAT} needs a number as 'p', but got '{p}'");
            p.parse().map_err(refusal)
        };
        let p = properties.p.as_ref().map(order).transpose()?;
        let metric = Metric::parse(&properties.metric, p)
            .map_err(|error| plan_datafusion_err!("{FORMAT}: {error}"))?;
        check_type(FORMAT, schema.field(vector).data_type(), metric)?;
        let is_named = |known: &Algorithm| known.name().eq_ignore_ascii_case(&properties.algorithm);
        let Some(algorithm) = Algorithm::ALL.into_iter().find(is_named) else {
            return plan_err!(
                "{FORMAT} has no algorithm '{}': use one of {}",
                properties.algorithm,
                Algorithm::ALL.map(Algorithm::name).join(", ")
            );
        };
        if properties.segment_rows == 0 {
            return plan_err!("{FORMAT} needs 'segment_rows' of 1 or more");
        }
        Ok(Self {
            location,
            storage: None,
            properties,
            schema,
            vector,
            metric,
            algorithm,
        })
    }

    pub fn stored_in(self, storage: Option<Storage>) -> Self {
        Self { storage, ..self }
    }

    /// How long superseded files are kept.
    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.properties.grace_seconds.into())
    }
}
