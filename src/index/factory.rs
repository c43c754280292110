//! `CREATE EXTERNAL TABLE ... STORED AS VECTOR_INDEX`: builds an index, or opens one.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{
    DFSchema, TableReference, exec_err, not_impl_err, plan_datafusion_err, plan_err,
};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    CreateExternalTable, EmptyRelation, LogicalPlan, LogicalPlanBuilder,
};
use datafusion::prelude::SQLOptions;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use datafusion_cuda_kernels::distance::Metric;
use parking_lot::Mutex;
use uuid::Uuid;

use super::change::{Change, Kind};
use super::current::Index;
use super::definition::Definition;
use super::storage::Storage;
use super::storage::manifest::Properties;
use super::table::{IndexTable, ROW_ID};
use crate::config::Settings;
use crate::vector::check_type;

pub(crate) const FORMAT: &str = "VECTOR_INDEX";
const MEMORY: &str = "memory://";
const OPTIONS: [&str; 8] = [
    "from",
    "vector",
    "metric",
    "p",
    "algorithm",
    "segment_rows",
    "grace_seconds",
    "refresh_seconds",
];
const SEGMENT_ROWS: usize = 1 << 24;
const GRACE_SECONDS: u32 = 600;

#[derive(Debug, Default)]
pub(super) struct Factory {
    /// The session's indexes in memory, each for as long as something uses it.
    in_memory: Mutex<HashMap<String, Weak<Index>>>,
}

#[async_trait]
impl TableProviderFactory for Factory {
    async fn create(
        &self,
        session: &dyn Session,
        statement: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let [location] = &statement.locations[..] else {
            return plan_err!("{FORMAT} takes one location");
        };
        if !statement.table_partition_cols.is_empty()
            || !statement.order_exprs.is_empty()
            || !statement.constraints.is_empty()
            || statement.unbounded
        {
            return plan_err!("{FORMAT} takes no PARTITIONED BY, WITH ORDER, UNBOUNDED or keys");
        }
        let given = Given::new(&statement.options)?;
        // A session may have an object store of its own under this scheme.
        let (location, storage) = match Storage::new(session.runtime_env(), location) {
            Ok(storage) => (storage.url.clone(), Some(storage)),
            Err(_) if location.starts_with(MEMORY) => {
                (location.trim_end_matches('/').to_owned(), None)
            }
            Err(error) => return Err(error),
        };
        if storage.is_some() && !statement.column_defaults.is_empty() {
            return plan_err!("{FORMAT} cannot store a DEFAULT: give the value in each INSERT");
        }
        let index = match (given.text("from"), statement.schema.fields().is_empty()) {
            (None, true) => self.open(session, &location, storage, &given).await?,
            (Some(_), false) => {
                return plan_err!(
                    "{FORMAT} takes its columns from 'from': leave out the list of columns"
                );
            }
            (from, _) => {
                let source = match from {
                    Some(from) => analysed(session, from).await?,
                    None => LogicalPlan::EmptyRelation(EmptyRelation {
                        produce_one_row: false,
                        schema: Arc::clone(&statement.schema),
                    }),
                };
                self.build(session, location, storage, &source, &given)
                    .await?
            }
        };
        let mut table = IndexTable::new(index);
        table.statement.clone_from(&statement.definition);
        table.defaults.clone_from(&statement.column_defaults);
        Ok(Arc::new(table))
    }
}

impl Factory {
    async fn open(
        &self,
        session: &dyn Session,
        location: &str,
        storage: Option<Storage>,
        given: &Given<'_>,
    ) -> Result<Arc<Index>> {
        let index = match storage {
            Some(storage) => Arc::new(Index::open(storage, given.refresh_interval()?).await?),
            None => self.in_memory.lock().get(location).and_then(Weak::upgrade).ok_or_else(|| {
                plan_datafusion_err!("there is no index in {location}: one in memory lasts only as long as its tables")
            })?,
        };
        let definition = &index.definition;
        let asked = Definition::new(
            String::new(),
            given.over(definition.properties.clone())?,
            Arc::clone(&definition.schema),
        )?;
        let essence = |of: &Definition| {
            (
                of.vector,
                of.metric,
                of.algorithm,
                of.properties.segment_rows,
                of.grace(),
            )
        };
        if essence(&asked) != essence(definition) {
            return plan_err!(
                "the index in {location} was built with other options (vector '{}', metric '{}', algorithm '{}'): leave them out to open it",
                definition.properties.vector,
                definition.metric,
                definition.algorithm.name()
            );
        }
        // Workers read their own segments.
        if !crate::execution::has_workers(session.config()) {
            index.current().contents().await?;
        }
        index.sweep().await;
        Ok(index)
    }

    async fn build(
        &self,
        session: &dyn Session,
        location: String,
        storage: Option<Storage>,
        source: &LogicalPlan,
        given: &Given<'_>,
    ) -> Result<Arc<Index>> {
        let schema = schema(source)?;
        let defaults = Properties {
            id: Uuid::new_v4().simple().to_string(),
            vector: match given.text("vector") {
                Some(_) => String::new(),
                None => only_vector(&schema)?,
            },
            metric: Metric::L2.name().to_owned(),
            p: None,
            algorithm: "auto".to_owned(),
            segment_rows: SEGMENT_ROWS,
            grace_seconds: GRACE_SECONDS,
        };
        let refresh_interval = given.refresh_interval()?;
        let definition = Definition::new(location, given.over(defaults)?, schema)?;
        match &storage {
            Some(storage) => storage.check_is_vacant().await?,
            None => self.claim(&definition.location, Weak::new())?,
        }
        let job = Settings::of(session.config_options())?.job();
        // Only a statement that has started gives `now()` a value.
        let mut state = session.as_any().downcast_ref::<SessionState>().cloned();
        state
            .iter_mut()
            .for_each(SessionState::mark_start_execution);
        let planner = state.as_ref().map_or(session, |state| state);
        let input = planner.create_physical_plan(source).await?;
        let (change, _reservation) = Change::read(
            Kind::Overwrite(0),
            input,
            &definition.schema,
            session.task_ctx(),
        )
        .await?;
        let index = Arc::new(
            Index::create(
                &job,
                definition.stored_in(storage),
                change,
                refresh_interval,
            )
            .await?,
        );
        if index.definition.storage.is_none() {
            self.claim(&index.definition.location, Arc::downgrade(&index))?;
        }
        Ok(index)
    }

    fn claim(&self, location: &str, index: Weak<Index>) -> Result<()> {
        let mut known = self.in_memory.lock();
        known.retain(|_, index| index.strong_count() > 0);
        if known.contains_key(location) {
            return exec_err!(
                "there is already an index in {location}: replace its rows with INSERT OVERWRITE, or drop the tables, views and prepared statements that use it"
            );
        }
        known.insert(location.to_owned(), index);
        Ok(())
    }
}

/// The statement's options. Those with a prefix of their own, such as `aws.region`, are for an engine's object stores.
struct Given<'a>(&'a HashMap<String, String>);

impl<'a> Given<'a> {
    fn new(options: &'a HashMap<String, String>) -> Result<Self> {
        let mut names = options.keys().filter_map(|key| key.strip_prefix("format."));
        match names.find(|name| !OPTIONS.contains(name)) {
            Some(name) => plan_err!(
                "{FORMAT} has no option '{name}': its options are {}",
                OPTIONS.join(", ")
            ),
            None => Ok(Self(options)),
        }
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        self.0.get(&format!("format.{name}")).map(String::as_str)
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: &str| {
            text.parse().map_err(|_| {
                plan_datafusion_err!(
                    "{FORMAT} needs a whole number, 0 or more, as '{name}', but got '{text}'"
                )
            })
        };
        self.text(name).map(parse).transpose()
    }

    fn refresh_interval(&self) -> Result<Duration> {
        Ok(Duration::from_secs(
            self.number("refresh_seconds")?.unwrap_or(0),
        ))
    }

    /// The properties, with those that are given in place of their own.
    fn over(&self, own: Properties) -> Result<Properties> {
        let text = |name: &str| self.text(name).map(str::to_owned);
        Ok(Properties {
            id: own.id,
            vector: text("vector").unwrap_or(own.vector),
            metric: text("metric").unwrap_or(own.metric),
            p: text("p").or(own.p),
            algorithm: text("algorithm").unwrap_or(own.algorithm),
            segment_rows: self.number("segment_rows")?.unwrap_or(own.segment_rows),
            grace_seconds: self.number("grace_seconds")?.unwrap_or(own.grace_seconds),
        })
    }
}

/// The [`source`] with its true types. Until it is analysed, a `CASE` or a `UNION` has that of its first branch.
async fn analysed(session: &dyn Session, from: &str) -> Result<LogicalPlan> {
    let Some(state) = session.as_any().downcast_ref::<SessionState>() else {
        return not_impl_err!("{FORMAT} can read 'from' only in a SessionContext");
    };
    let plan = source(state, from).await?;
    (state.analyzer()).execute_and_check(plan, state.config_options(), |_, _| {})
}

/// The rows that `'from'` stands for: a table, a view, a file, or a query and no other statement.
async fn source(state: &SessionState, from: &str) -> Result<LogicalPlan> {
    let parsed = state.sql_to_statement(from, &state.config_options().sql_parser.dialect);
    if let Ok(Statement::Statement(statement)) = &parsed
        && let ast::Statement::Query(_) = **statement
    {
        let plan = state.statement_to_plan(parsed?).await?;
        let read_only = SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false);
        return read_only.verify_plan(&plan).map(|()| plan);
    }
    for name in [TableReference::parse_str(from), TableReference::bare(from)] {
        if let Ok(schema) = state.schema_for_ref(name.clone())
            && let Some(table) = schema.table(name.table()).await?
        {
            return LogicalPlanBuilder::scan(name, provider_as_source(table), None)?.build();
        }
    }
    match parsed {
        Ok(_) => plan_err!("{FORMAT} needs a table or a query as 'from', but got: {from}"),
        Err(error) if from.contains(char::is_whitespace) => {
            Err(error.context("'from' is neither a table nor a query"))
        }
        _ => plan_err!("table '{from}' not found"),
    }
}

fn schema(source: &LogicalPlan) -> Result<SchemaRef> {
    let schema = Arc::new(Schema::new(source.schema().fields().clone()));
    DFSchema::try_from(Arc::clone(&schema))?.check_names()?;
    match schema.column_with_name(ROW_ID) {
        Some(_) => plan_err!("{FORMAT} cannot have a column '{ROW_ID}': rename it"),
        None => Ok(schema),
    }
}

fn only_vector(schema: &Schema) -> Result<String> {
    let is_vector =
        |data_type| check_type(FORMAT, data_type, Metric::L2).is_ok() && !data_type.is_null();
    let vectors: Vec<_> = schema
        .fields()
        .iter()
        .filter(|field| is_vector(field.data_type()))
        .collect();
    match vectors[..] {
        [field] => Ok(field.name().clone()),
        _ => plan_err!(
            "{FORMAT} needs the option 'vector', since {} of its columns are lists of numbers",
            vectors.len()
        ),
    }
}
