//! Runs sqllogictest files.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::ArrayFormatter;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::prelude::SessionContext;
use datafusion_cuda::CudaOptions;
use datafusion_cuda_kernels::device::totals;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::output::VALUES;
use crate::session::{self, SessionArgs};

/// The line by which a file says that it has no work for a GPU.
const NO_KERNEL: &str = "# Launches no kernel.";

/// Runs every file and prints a line for each; fails if any did.
pub async fn run_files(paths: &[PathBuf], args: &SessionArgs, expect_gpu: bool) -> Result<()> {
    let mut failures = 0;
    for path in paths {
        let started = Instant::now();
        let outcome = run_file(path, args, expect_gpu).await;
        let (name, seconds) = (path.display(), started.elapsed().as_secs_f64());
        let printed = match outcome {
            Ok(launches) => writeln!(
                io::stdout(),
                "ok      {name} ({seconds:.2} s, {launches} launches)"
            ),
            Err(error) => {
                failures += 1;
                writeln!(io::stdout(), "FAILED  {name}\n{}", error.message())
            }
        };
        // A closed pipe must not pass for a run in which every file succeeded.
        printed.map_err(|error| exec_datafusion_err!("cannot print the outcome: {error}"))?;
    }
    if failures > 0 {
        return exec_err!("{failures} of {} files failed", paths.len());
    }
    Ok(())
}

/// Returns the number of kernels that the file launched.
async fn run_file(path: &Path, args: &SessionArgs, expect_gpu: bool) -> Result<u64> {
    let may_skip_gpu = session::read_script(path)?
        .lines()
        .any(|line| line == NO_KERNEL);
    let config = args.open().await?.copied_config();
    let mut runner = Runner::new(|| async { args.open().await.map(Connection) });
    if let Some(options) = config.options().extensions.get::<CudaOptions>() {
        runner.add_label(&options.device().to_string());
    }

    let before = totals().launches;
    let outcome = runner.run_file_async(path).await;
    outcome.map_err(|error| exec_datafusion_err!("{}", error.display(false)))?;
    let launches = totals().launches - before;
    if expect_gpu && launches == 0 && !may_skip_gpu {
        return exec_err!("no kernel was launched; if none should be, add the line `{NO_KERNEL}`");
    }
    Ok(launches)
}

struct Connection(SessionContext);

#[async_trait]
impl AsyncDB for Connection {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    /// A record may hold several statements; the last one gives its rows.
    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        let mut output = DBOutput::StatementComplete(0);
        for statement in session::parse(&self.0, sql)? {
            let frame = session::plan(&self.0, statement).await?;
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
