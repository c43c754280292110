//! Reads statements from a prompt or a pipe, and runs each as soon as it is complete.

use std::io::{self, Write};
use std::mem;

use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use datafusion_cuda::script;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::output::{self, Format};
use crate::shell::Shell;

const HISTORY_FILE: &str = ".datafusion_cuda_history";
const HISTORY_ENTRIES: usize = 1000;

const HELP: &str = "\
End each statement with a semicolon. Ctrl-C cancels, and Ctrl-D or \\q quits.
  SELECT * FROM cuda_status();     the GPU that was found, or why none was
  SELECT * FROM 'file.parquet';    read a Parquet, CSV, JSON or Arrow file
  SHOW TABLES;  DESCRIBE name;     what the session holds
  SHOW FUNCTIONS LIKE 'tdigest%';  a function's documentation";

/// Runs standard input to its end or, unless told to keep going, to the first statement that fails.
pub async fn standard_input(shell: &Shell, keep_going: bool) -> Result<()> {
    let mut failures = 0;
    while let Some(sql) = next_statements(shell)? {
        match shell.run(&sql).await {
            Err(error) if keep_going => {
                failures += 1;
                output::report(&error);
                if shell.format == Format::Timing {
                    writeln!(io::stdout(), "failed")?;
                }
            }
            outcome => outcome?,
        }
    }
    match failures {
        0 => Ok(()),
        _ => exec_err!("{failures} of the statements failed"),
    }
}

/// Reads up to a line that ends a statement, or to the end of the input.
fn next_statements(shell: &Shell) -> Result<Option<String>> {
    let mut sql = String::new();
    loop {
        let start = sql.len();
        if io::stdin().read_line(&mut sql)? == 0 {
            return Ok((start > 0).then_some(sql));
        }
        if may_end_statement(&sql[start..]) && is_complete(shell, &sql)? {
            return Ok(Some(sql));
        }
    }
}

/// Tokenising the statement again for every line with a semicolon in its text would take quadratic time.
fn may_end_statement(line: &str) -> bool {
    let mut rests = line
        .match_indices(';')
        .map(|(at, _)| line[at + 1..].trim_start());
    rests.any(|rest| rest.is_empty() || ["--", "/*", "#"].iter().any(|mark| rest.starts_with(mark)))
}

/// The interactive loop, which outlives failed and cancelled statements.
pub async fn prompt(shell: &Shell) -> Result<()> {
    let config = Config::builder().max_history_size(HISTORY_ENTRIES);
    let mut editor = config
        .and_then(|config| DefaultEditor::with_config(config.build()))
        .map_err(terminal_error)?;
    // History is a convenience: the prompt works without a home folder that it can write to.
    let history = std::env::home_dir().map(|home| home.join(HISTORY_FILE));
    if let Some(path) = &history {
        let _ = editor.load_history(path);
    }
    if !shell.quiet {
        let version = env!("CARGO_PKG_VERSION");
        writeln!(
            io::stderr(),
            "datafusion-cuda {version}. Type \\? for help."
        )?;
    }

    let mut pending = String::new();
    loop {
        let line = match editor.readline(if pending.is_empty() { "> " } else { ". " }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                pending.clear();
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(terminal_error(error)),
        };
        match (pending.is_empty(), line.trim().trim_end_matches(';')) {
            (true, "") => continue,
            (true, "\\q" | "quit" | "exit") => return Ok(()),
            (true, "\\?" | "help") => {
                writeln!(io::stdout(), "{HELP}")?;
                continue;
            }
            _ => pending += &(line + "\n"),
        }
        if !is_complete(shell, &pending)? {
            continue;
        }

        let sql = mem::take(&mut pending);
        editor
            .add_history_entry(sql.trim_end())
            .map_err(terminal_error)?;
        if let Some(path) = &history {
            let _ = editor.append_history(path);
        }
        tokio::select! {
            outcome = shell.run(&sql) => outcome.unwrap_or_else(|error| output::report(&error)),
            _ = tokio::signal::ctrl_c() => writeln!(io::stderr(), "Cancelled")?,
        }
    }
}

fn is_complete(shell: &Shell, sql: &str) -> Result<bool> {
    Ok(ends_with_semicolon(
        script::dialect(&shell.context)?.as_ref(),
        sql,
    ))
}

/// A semicolon in a string or a comment ends nothing, and neither does one in an open string.
fn ends_with_semicolon(dialect: &dyn Dialect, sql: &str) -> bool {
    Tokenizer::new(dialect, sql).tokenize().is_ok_and(|tokens| {
        let last = tokens
            .iter()
            .rfind(|token| !matches!(token, Token::Whitespace(_)));
        last == Some(&Token::SemiColon)
    })
}

fn terminal_error(error: ReadlineError) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
