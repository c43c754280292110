//! An index as DataFusion sees it.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::default_table_source::DefaultTableSource;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Column, not_impl_err};
use datafusion::error::Result;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, LogicalPlan, TableSource, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion_cuda_kernels::distance::Metric;
use tokio::sync::OnceCell;

use super::change::Kind;
use super::current::Index;
use super::scan::IndexScanExec;
use super::snapshot::Snapshot;
use super::write::IndexWriteExec;

/// The column that `DELETE` and `UPDATE` add to their scan.
pub(super) const ROW_ID: &str = "__index_row";

#[derive(Debug, Clone)]
pub(crate) struct IndexTable {
    pub(super) index: Arc<Index>,
    /// The index's columns, and then perhaps [`ROW_ID`].
    schema: SchemaRef,
    /// The one snapshot of a statement that names the index more than once.
    pinned: Option<Arc<OnceCell<Arc<Snapshot>>>>,
    pub(super) statement: Option<String>,
    pub(super) defaults: HashMap<String, Expr>,
}

impl IndexTable {
    pub(super) fn new(index: Arc<Index>) -> Self {
        Self {
            schema: Arc::clone(&index.definition.schema),
            index,
            pinned: None,
            statement: None,
            defaults: HashMap::new(),
        }
    }

    pub fn of(source: &Arc<dyn TableSource>) -> Option<&Self> {
        source
            .downcast_ref::<DefaultTableSource>()?
            .table_provider
            .downcast_ref()
    }

    pub(super) fn pinned(&self, snapshot: &Arc<OnceCell<Arc<Snapshot>>>) -> Self {
        Self {
            pinned: Some(Arc::clone(snapshot)),
            ..self.clone()
        }
    }

    pub(super) fn with_row_ids(&self) -> Self {
        Self {
            schema: with_row_ids(&self.index.definition.schema),
            ..self.clone()
        }
    }

    /// A statement that writes must read the last version, however recently the session looked.
    async fn snapshot(&self, writes: bool) -> Result<Arc<Snapshot>> {
        let take = || async {
            match writes || self.pinned.is_some() {
                true => self.index.refresh().await,
                false => self.index.snapshot().await,
            }
        };
        match &self.pinned {
            Some(pinned) => pinned.get_or_try_init(take).await.cloned(),
            None => take().await,
        }
    }
}

pub(super) fn with_row_ids(schema: &Schema) -> SchemaRef {
    let mut fields = schema.fields().to_vec();
    fields.push(Arc::new(Field::new(ROW_ID, DataType::UInt64, false)));
    Arc::new(Schema::new(fields))
}

#[async_trait]
impl TableProvider for IndexTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.statement.as_deref()
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.defaults.get(column)
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = projection
            .cloned()
            .unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let snapshot = self
            .snapshot(self.schema.fields().len() > self.index.definition.schema.fields().len())
            .await?;
        Ok(Arc::new(IndexScanExec::try_new(
            snapshot,
            columns,
            session.config().target_partitions(),
        )?))
    }

    async fn insert_into(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let kind = match operation {
            InsertOp::Append => Kind::Insert,
            InsertOp::Overwrite => Kind::Overwrite(self.snapshot(true).await?.version),
            InsertOp::Replace => {
                return not_impl_err!(
                    "an index has no keys to replace rows by: use DELETE and INSERT, or UPDATE"
                );
            }
        };
        IndexWriteExec::plan(input, &self.index, kind, session)
    }

    async fn truncate(&self, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let nothing = Arc::new(EmptyExec::new(self.schema()));
        self.insert_into(session, nothing, InsertOp::Overwrite)
            .await
    }
}

/// The metric of the index whose vector column `expr` is, over the result of `plan`.
pub(crate) fn metric_of(plan: &LogicalPlan, expr: &Expr) -> Option<Metric> {
    let column: &Column = match expr {
        Expr::Alias(alias) => return metric_of(plan, &alias.expr),
        other => other.try_as_col()?,
    };
    let place = plan.schema().maybe_index_of_column(column)?;
    match plan {
        LogicalPlan::TableScan(scan) => {
            let definition = &IndexTable::of(&scan.source)?.index.definition;
            (column.name == definition.properties.vector).then_some(definition.metric)
        }
        LogicalPlan::Projection(projection) => {
            metric_of(&projection.input, &projection.expr[place])
        }
        LogicalPlan::SubqueryAlias(alias) => metric_of(
            &alias.input,
            &alias.input.schema().qualified_field(place).into(),
        ),
        _ => plan
            .inputs()
            .into_iter()
            .find_map(|input| metric_of(input, expr)),
    }
}
