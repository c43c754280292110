//! Runs [sqllogictest](sqllogictest) files against any context.
//!
//! ```ignore
//! slt::run_file("tests/orders.slt", || async { Ok(my_context()) }).await?;
//! ```
//!
//! Values are spelled as Arrow does, with `NULL` and `(empty)`. For labels, validators or rewriting
//! a file's results, give a [`Connection`] to a [`sqllogictest::Runner`] of your own.

use std::path::Path;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::prelude::SessionContext;
pub use sqllogictest;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::{CudaOptions, script};

const VALUES: FormatOptions<'static> = FormatOptions::new().with_null("NULL");

/// Runs one file, up to its first failure. `open` gives a context for each connection.
///
/// `onlyif` and `skipif` take the `cuda.device` that the context starts with, and `workers` if it has any.
pub async fn run_file<Opening>(path: impl AsRef<Path>, open: impl Fn() -> Opening) -> Result<()>
where
    Opening: Future<Output = Result<SessionContext>>,
{
    let config = open().await?.copied_config();
    let mut runner = Runner::new(|| async { open().await.map(Connection) });
    if let Some(options) = config.options().extensions.get::<CudaOptions>() {
        runner.add_label(&options.device().to_string());
    }
    if crate::execution::has_workers(&config) {
        runner.add_label("workers");
    }
    let outcome = runner.run_file_async(path).await;
    outcome.map_err(|error| exec_datafusion_err!("{}", error.display(false)))
}

/// A context as a database for sqllogictest.
pub struct Connection(pub SessionContext);

#[async_trait]
impl AsyncDB for Connection {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    /// A record may hold several statements; the last one gives its rows.
    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        let mut output = DBOutput::StatementComplete(0);
        for statement in script::parse(&self.0, sql)? {
            let frame = script::plan(&self.0, statement).await?;
            let types = vec![DefaultColumnType::Any; frame.schema().fields().len()];
            let mut rows = Vec::new();
            for batch in frame.collect().await? {
                append_rows(&batch, &mut rows)?;
            }
            output = DBOutput::Rows { types, rows };
        }
        Ok(output)
    }

    async fn shutdown(&mut self) {}
}

fn append_rows(batch: &RecordBatch, rows: &mut Vec<Vec<String>>) -> Result<()> {
    let first = rows.len();
    rows.resize(first + batch.num_rows(), Vec::new());
    for column in batch.columns() {
        let formatter = ArrayFormatter::try_new(column, &VALUES)?;
        for (index, row) in rows[first..].iter_mut().enumerate() {
            let text = formatter.value(index).try_to_string()?;
            row.push(if text.is_empty() {
                "(empty)".to_owned()
            } else {
                text
            });
        }
    }
    Ok(())
}
