//! SQL text that holds several statements, as the shell, sqllogictest files and Python take it.

use std::collections::VecDeque;

use datafusion::common::plan_datafusion_err;
use datafusion::error::Result;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::{DFParserBuilder, ParserInput, Statement};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};

/// The SQL dialect that `context` is set to.
pub fn dialect(context: &SessionContext) -> Result<Box<dyn Dialect>> {
    let name = context.copied_config().options().sql_parser.dialect;
    dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("unsupported SQL dialect {name}"))
}

/// Splits text, or its tokens, into statements.
pub fn parse<'a>(
    context: &SessionContext,
    sql: impl Into<ParserInput<'a>>,
) -> Result<VecDeque<Statement>> {
    let depth = context.copied_config().options().sql_parser.recursion_limit;
    let input = match sql.into() {
        // Windows editors start a file with a byte-order mark.
        ParserInput::Sql(text) => text.trim_start_matches('\u{feff}').into(),
        tokens => tokens,
    };
    DFParserBuilder::new(input)
        .with_dialect(dialect(context)?.as_ref())
        .with_recursion_limit(depth.get())
        .build()?
        .parse_statements()
}

/// Plans a query. Statements such as `CREATE TABLE` and `SET` take effect here.
pub async fn plan(context: &SessionContext, statement: Statement) -> Result<DataFrame> {
    let plan = context.state().statement_to_plan(statement).await?;
    context.execute_logical_plan(plan).await
}
