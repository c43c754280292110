//! A session: its SQL, its parameters and its tables.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::datatypes::FieldRef;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::{TableReference, plan_datafusion_err};
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl,
};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::{DataFrame, SQLOptions, SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use datafusion_cuda::{CudaOptions, files, parse_size, script};
use pyo3::prelude::*;

use crate::arrow::{Row, Rows};
use crate::error::Result;
use crate::frame::Frame;
use crate::runtime::wait;
use crate::schema::infer_schema;

#[pyclass(frozen, module = "datafusion_cuda._native")]
pub struct Context(pub SessionContext);

#[pymethods]
impl Context {
    #[new]
    fn new(settings: Vec<(String, String)>, memory_limit: Option<&str>) -> Result<Self> {
        let mut config = SessionConfig::from_env()?.with_option_extension(CudaOptions::default());
        config = config.with_information_schema(true);
        for (name, value) in settings {
            config.options_mut().set(&name, &value)?;
        }
        let memory_limit = memory_limit.map(parse_size).transpose()?;
        Ok(Self(files::open_session(config, memory_limit)?))
    }

    /// Runs the statements in order, and gives the last one's rows. `values` has one row, with a
    /// column for each parameter.
    fn sql(
        &self,
        py: Python<'_>,
        sql: &str,
        allowed: (bool, bool, bool),
        values: Option<Bound<'_, PyAny>>,
        tables: HashMap<String, PyRef<'_, Frame>>,
    ) -> Result<Frame> {
        let (ddl, dml, statements) = allowed;
        let options = SQLOptions::new()
            .with_allow_ddl(ddl)
            .with_allow_dml(dml)
            .with_allow_statements(statements);
        let values = values
            .map(|row| Rows::import(&row)?.first_row())
            .transpose()?;
        let mut lent = LentTables::new(&self.0);
        let mut statements = match tables.is_empty() {
            true => script::parse(&self.0, sql)?,
            false => script::parse(&self.0, lent.name_in(sql, &tables)?)?,
        };
        let last = statements.pop_back();
        let last = last.ok_or_else(|| plan_datafusion_err!("the SQL has no statement"))?;
        let context = self.0.clone();
        let frame = wait(py, async move {
            for statement in statements {
                let frame = plan(&context, statement, options, &values).await?;
                frame.collect().await?;
            }
            plan(&context, last, options, &values).await
        });
        frame.map(Frame)
    }

    /// A run of rows for each core: a scan then uses them all, and can be put back in order.
    fn read_arrow(&self, source: &Bound<'_, PyAny>) -> Result<Frame> {
        let (rows, state) = (Rows::import(source)?, self.0.state());
        let batches = rows.len().div_ceil(state.config().batch_size());
        let runs = rows.split(batches.clamp(1, state.config().target_partitions()));
        let table = Arc::new(MemTable::try_new(rows.schema, runs)?);
        Frame::scan(&self.0, table)
    }

    /// `schema` and `partitions` are tables without rows. `options` are the format's, as in SQL.
    fn read_files(
        &self,
        format: String,
        extension: String,
        paths: Vec<String>,
        options: HashMap<String, String>,
        schema: Option<Bound<'_, PyAny>>,
        partitions: Bound<'_, PyAny>,
    ) -> Result<Frame> {
        let state = self.0.state();
        let factory = state.get_file_format_factory(&format);
        let factory = factory.ok_or_else(|| plan_datafusion_err!("there is no format {format}"))?;
        let folders = Rows::import(&partitions)?.schema;
        let column = |field: &FieldRef| (field.name().clone(), field.data_type().clone());
        let listing = ListingOptions::new(factory.create(&state, &options)?)
            .with_file_extension(extension)
            .with_table_partition_cols(folders.fields().iter().map(column).collect());
        let urls: Vec<_> = paths
            .iter()
            .map(ListingTableUrl::parse)
            .collect::<DataFusionResult<_>>()?;
        let schema = match schema {
            Some(schema) => Rows::import(&schema)?.schema,
            None => wait(
                partitions.py(),
                infer_schema(state, listing.clone(), urls.clone()),
            )?,
        };
        let config = ListingTableConfig::new_with_multi_paths(urls)
            .with_listing_options(listing)
            .with_schema(schema);
        Frame::scan(&self.0, Arc::new(ListingTable::try_new(config)?))
    }

    fn register(&self, name: &str, frame: &Frame) -> Result<()> {
        self.0.register_table(name, provider(frame.0.clone()))?;
        Ok(())
    }

    fn deregister(&self, name: &str) -> Result<()> {
        self.0.deregister_table(name)?;
        Ok(())
    }

    fn table(&self, py: Python<'_>, name: String) -> Result<Frame> {
        let context = self.0.clone();
        wait(py, async move { context.table(name).await }).map(Frame)
    }

    fn table_exist(&self, name: &str) -> Result<bool> {
        Ok(self.0.table_exist(name)?)
    }

    fn session_id(&self) -> String {
        self.0.session_id()
    }
}

impl Frame {
    /// Each scan has a name of its own, so that two of them can be joined.
    fn scan(context: &SessionContext, table: Arc<dyn TableProvider>) -> Result<Self> {
        let plan = LogicalPlanBuilder::scan(unique("table"), provider_as_source(table), None)?;
        Ok(Self(DataFrame::new(context.state(), plan.build()?)))
    }
}

fn unique(stem: &str) -> TableReference {
    static COUNT: AtomicUsize = AtomicUsize::new(1);
    TableReference::bare(format!("{stem}#{}", COUNT.fetch_add(1, Relaxed)))
}

/// The table itself if the frame only scans it, so that it can be written to; otherwise a view.
fn provider(frame: DataFrame) -> Arc<dyn TableProvider> {
    if let LogicalPlan::TableScan(scan) = frame.logical_plan()
        && let Ok(table) = source_as_provider(&scan.source)
    {
        return table;
    }
    frame.into_view()
}

/// A statement that writes is run now and once, however often its row count is then read.
async fn plan(
    context: &SessionContext,
    statement: Statement,
    options: SQLOptions,
    values: &Option<Row>,
) -> DataFusionResult<DataFrame> {
    let mut plan = context.state().statement_to_plan(statement).await?;
    options.verify_plan(&plan)?;
    if let Some(values) = values {
        plan = plan.with_param_values(values.clone())?;
    }
    let frame = context.execute_logical_plan(plan).await?;
    let run = match frame.logical_plan() {
        LogicalPlan::Analyze(analyze) => &*analyze.input,
        other => other,
    };
    match run {
        LogicalPlan::Dml(_) | LogicalPlan::Copy(_) => context.read_batches(frame.collect().await?),
        _ => Ok(frame),
    }
}

/// Tables that were given as parameters. They are in the catalog only while their SQL is planned.
struct LentTables<'a> {
    context: &'a SessionContext,
    names: Vec<TableReference>,
}

impl<'a> LentTables<'a> {
    fn new(context: &'a SessionContext) -> Self {
        let names = Vec::new();
        Self { context, names }
    }

    /// The tokens of `sql`, with a table's name in place of each `$parameter` that is one.
    fn name_in(
        &mut self,
        sql: &str,
        tables: &HashMap<String, PyRef<'_, Frame>>,
    ) -> DataFusionResult<Vec<TokenWithSpan>> {
        let dialect = script::dialect(self.context)?;
        let mut tokens = script::tokenize(&*dialect, sql)?;
        for token in &mut tokens {
            if let Token::Placeholder(id) = &token.token
                && let Some(frame) = id.get(1..).and_then(|name| tables.get(name))
            {
                let name = unique(id);
                self.context
                    .register_table(name.clone(), provider(frame.0.clone()))?;
                token.token = Token::make_word(name.table(), Some('"'));
                self.names.push(name);
            }
        }
        Ok(tokens)
    }
}

impl Drop for LentTables<'_> {
    fn drop(&mut self) {
        for name in self.names.drain(..) {
            // The statements may have dropped the schema, and the table with it.
            let _ = self.context.deregister_table(name);
        }
    }
}
