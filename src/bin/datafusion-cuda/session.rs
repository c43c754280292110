//! Opens a session as the command line describes it, and turns text into statements.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};

use datafusion::common::{exec_datafusion_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};

#[derive(clap::Args, Clone)]
pub struct SessionArgs {
    /// Cap the host memory of DataFusion's operators, as in 4G or 512M
    #[arg(short, long, value_name = "SIZE", value_parser = datafusion_cuda::parse_size)]
    memory_limit: Option<usize>,

    /// Run the statements in this file first, printing nothing
    #[arg(short, long, value_name = "FILE")]
    rc: Vec<PathBuf>,
}

impl SessionArgs {
    pub async fn open(&self) -> Result<SessionContext> {
        let config = SessionConfig::from_env()?.with_information_schema(true);
        let mut runtime = RuntimeEnvBuilder::new();
        if let Some(limit) = self.memory_limit {
            runtime = runtime.with_memory_limit(limit, 1.0);
        }
        let mut context =
            SessionContext::new_with_config_rt(config, runtime.build_arc()?).enable_url_table();
        datafusion_cuda::register(&mut context)?;
        for path in &self.rc {
            for statement in parse(&context, &read_script(path)?)? {
                plan(&context, statement).await?.collect().await?;
            }
        }
        Ok(context)
    }
}

pub fn read_script(path: &Path) -> Result<String> {
    fs::read_to_string(path)
        .map_err(|error| exec_datafusion_err!("cannot read {}: {error}", path.display()))
}

pub fn dialect(context: &SessionContext) -> Result<Box<dyn Dialect>> {
    let name = context.copied_config().options().sql_parser.dialect;
    dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("unsupported SQL dialect {name}"))
}

pub fn parse(context: &SessionContext, sql: &str) -> Result<VecDeque<Statement>> {
    let depth = context.copied_config().options().sql_parser.recursion_limit;
    // Windows editors start a file with a byte-order mark.
    DFParserBuilder::new(sql.trim_start_matches('\u{feff}'))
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
