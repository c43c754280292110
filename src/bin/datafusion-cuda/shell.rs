//! Runs statements and prints their results.

use std::io::{self, Write};
use std::time::Instant;

use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use datafusion_cuda::script;
use futures::TryStreamExt;

use crate::output::{Format, Printer, is_closed_pipe};
use crate::progress::Progress;

#[derive(Clone)]
pub struct Shell {
    pub context: SessionContext,
    pub format: Format,
    pub max_rows: Option<usize>,
    pub quiet: bool,
}

impl Shell {
    /// Runs the statements of `sql` in order, up to the first that fails. Dropping the future
    /// cancels the one that is running.
    pub async fn run(&self, sql: &str) -> Result<()> {
        let mut started = Instant::now();
        for statement in script::parse(&self.context, sql)? {
            let progress = Progress::new(!self.quiet);
            // On a task of its own, a busy statement cannot hold up Ctrl-C or the progress line.
            let work = self.clone().execute(statement, started, progress.clone());
            let outcome = progress.show_during(SpawnedTask::spawn(work)).await;
            match outcome.map_err(|error| exec_datafusion_err!("the statement stopped: {error}"))? {
                // Nobody reads the rows, but later statements may write files.
                Err(error) if is_closed_pipe(&error) => {}
                outcome => outcome?,
            }
            started = Instant::now();
        }
        Ok(())
    }

    async fn execute(
        self,
        statement: Statement,
        started: Instant,
        progress: Progress,
    ) -> Result<()> {
        let frame = script::plan(&self.context, statement).await?;
        let mut stream = frame.execute_stream().await?;
        let mut printer = Printer::new(self.format, stream.schema(), self.max_rows);
        while let Some(batch) = stream.try_next().await? {
            let text = printer.push(batch)?;
            if !text.is_empty() {
                progress.print(&text)?;
            }
        }
        let elapsed = started.elapsed();
        let summary = printer.summary(elapsed);
        progress.print(&printer.finish(elapsed)?)?;
        if let Some(summary) = summary.filter(|_| !self.quiet) {
            writeln!(io::stderr(), "{summary}")?;
        }
        Ok(())
    }
}
