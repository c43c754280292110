//! Finds a table that is named only in a function's argument.
//!
//! DataFusion looks up the tables of a statement before it plans, and does not see such names. A
//! relation planner cannot reach the catalog either, but it can call an ordinary table function, to
//! which DataFusion passes the session. So nothing here holds on to a session.

use std::sync::Arc;
use std::{panic, thread};

use datafusion::catalog::{
    SchemaProvider, TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider,
};
use datafusion::common::{TableReference, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{
    DocSection, Documentation, Expr, LogicalPlan, LogicalPlanBuilder, lit,
};
use datafusion::sql::sqlparser::ast::{ObjectName, TableFactor};
use futures::FutureExt;

const LOOKUP: &str = "cuda_table";

pub(crate) fn documentation() -> Documentation {
    let section = DocSection {
        label: "Internal",
        ..DocSection::default()
    };
    let description = "Returns the rows of a table. The table functions use it to look up the relations that they are given by name.";
    Documentation::builder(section, description, "cuda_table(catalog, schema, table)").build()
}

pub(super) fn register(builder: &mut SessionStateBuilder) {
    let function = TableFunction::new(LOOKUP.to_owned(), Arc::new(Lookup));
    builder
        .table_functions()
        .get_or_insert_default()
        .insert(LOOKUP.to_owned(), Arc::new(function));
}

/// Plans `name` as `FROM name` would.
pub(super) fn scan(
    context: &mut dyn RelationPlannerContext,
    name: ObjectName,
) -> Result<LogicalPlan> {
    let table = context.object_name_to_table_reference(name.clone())?;
    // This finds CTEs, and tables that the statement also names elsewhere.
    let known = context.plan(TableFactor::Table {
        name,
        alias: None,
        args: None,
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    });
    let provider = context.context_provider();
    if known.is_ok() || provider.get_table_source(table.clone()).is_ok() {
        return known;
    }
    let name = table.clone().resolve(
        &provider.options().catalog.default_catalog,
        &provider.options().catalog.default_schema,
    );
    let parts = [name.catalog, name.schema, name.table].map(|part| lit(&*part));
    LogicalPlanBuilder::scan(
        table,
        provider.get_table_function_source(LOOKUP, parts.into())?,
        None,
    )?
    .build()
}

/// `cuda_table(catalog, schema, table)`.
#[derive(Debug)]
struct Lookup;

impl TableFunctionImpl for Lookup {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        fn text(expr: &Expr) -> Option<&str> {
            expr.as_literal()?.try_as_str()?
        }
        let [Some(catalog), Some(schema), Some(table)] =
            args.exprs().iter().map(text).collect::<Vec<_>>()[..]
        else {
            return plan_err!("{LOOKUP} takes the names of a catalog, a schema and a table");
        };
        let provider = args
            .session()
            .catalog_list()
            .catalog(catalog)
            .and_then(|catalog| catalog.schema(schema));
        let found = provider
            .map(|provider| wait_for(&*provider, table))
            .transpose()?
            .flatten();
        found.ok_or_else(|| {
            plan_datafusion_err!(
                "table '{}' not found",
                TableReference::full(catalog, schema, table)
            )
        })
    }
}

/// Planning cannot await. A lookup that must, as a file's does, starts again on a runtime of its
/// own, since this thread may be the only one that drives the caller's.
fn wait_for(schema: &dyn SchemaProvider, table: &str) -> Result<Option<Arc<dyn TableProvider>>> {
    let on_own_runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(schema.table(table))
    };
    schema.table(table).now_or_never().unwrap_or_else(|| {
        thread::scope(|scope| {
            scope
                .spawn(on_own_runtime)
                .join()
                .unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    })
}
