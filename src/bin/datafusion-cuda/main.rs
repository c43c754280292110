//! A SQL shell for DataFusion with the CUDA extension registered.

#![deny(unsafe_code)]

mod input;
mod output;
mod progress;
mod session;
mod shell;
mod slt;
#[cfg(feature = "distributed")]
mod worker;

use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use datafusion::common::runtime::JoinSet;
use datafusion::error::{DataFusionError, Result};

use crate::output::Format;
use crate::session::SessionArgs;
use crate::shell::Shell;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The rows of a result that the prompt shows when `--maxrows` is not given.
const PROMPT_ROWS: usize = 100;

/// Runs SQL on Apache DataFusion, with GPU-accelerated functions.
///
/// With no -c, -f or --slt, it reads statements from a prompt or from standard input.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// Run these statements and exit
    #[arg(short, long, value_name = "SQL", num_args = 1.., group = "action")]
    command: Vec<String>,

    /// Run the statements in these files and exit
    #[arg(short, long, value_name = "FILE", num_args = 1.., group = "action")]
    file: Vec<PathBuf>,

    /// How to print rows
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,

    /// Show at most this many rows of a table [default: 100 at the prompt, otherwise all]
    #[arg(long, value_name = "N")]
    maxrows: Option<usize>,

    /// Print only results and errors
    #[arg(short, long)]
    quiet: bool,

    /// Go on after a statement from standard input fails, and exit non-zero at the end
    #[arg(long, conflicts_with = "action")]
    keep_going: bool,

    /// Run the statements of -c or -f in this many sessions at once, as a load test
    #[arg(long, value_name = "N", default_value = "1", requires = "action")]
    sessions: NonZeroUsize,

    #[command(flatten)]
    session: SessionArgs,

    /// Run these sqllogictest files, each in a session of its own, and exit
    #[arg(long, value_name = "FILE", num_args = 1.., group = "action")]
    slt: Vec<PathBuf>,

    /// Fail a sqllogictest file that launches no kernel, unless it has the line "# Launches no kernel."
    #[arg(long, requires = "slt")]
    expect_gpu: bool,

    /// Run other sessions' tasks, which arrive at HOST:PORT. A bare port listens on this host only
    #[cfg(feature = "distributed")]
    #[arg(
        long,
        value_name = "ADDRESS",
        group = "action",
        conflicts_with = "workers"
    )]
    worker: Option<String>,

    /// Print the SQL reference as Markdown and exit
    #[arg(long, group = "action")]
    reference: bool,
}

/// DataFusion recurses once for each term of an expression. Only the pages that are used count.
const STACK_BYTES: usize = 128 << 20;

fn main() -> ExitCode {
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    let outcome = match thread.spawn(run_to_the_end).map(|thread| thread.join()) {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(panic)) => std::panic::resume_unwind(panic),
        Err(error) => Err(error.into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::report(&error);
            ExitCode::FAILURE
        }
    }
}

fn run_to_the_end() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build()?;
    let outcome = runtime.block_on(run(Args::parse()));
    // Work that a failed statement left behind must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn run(args: Args) -> Result<()> {
    if args.reference {
        return Ok(io::stdout().write_all(datafusion_cuda::sql_reference().as_bytes())?);
    }
    #[cfg(feature = "distributed")]
    if let Some(address) = &args.worker {
        return worker::run(&args.session.open().await?, address).await;
    }
    if !args.slt.is_empty() {
        return slt::run_files(&args.slt, &args.session, args.expect_gpu).await;
    }

    let scripted = !args.command.is_empty() || !args.file.is_empty();
    let interactive = !scripted && io::stdin().is_terminal();
    let mut shells = Vec::new();
    for _ in 0..args.sessions.get() {
        shells.push(Shell {
            context: args.session.open().await?,
            format: args.format,
            max_rows: args.maxrows.or(interactive.then_some(PROMPT_ROWS)),
            quiet: args.quiet,
        });
    }
    if interactive {
        return input::prompt(&shells[0]).await;
    } else if !scripted {
        return input::standard_input(&shells[0], args.keep_going).await;
    }
    let mut sessions = JoinSet::new();
    for shell in shells {
        let (commands, files) = (args.command.clone(), args.file.clone());
        sessions.spawn(async move {
            for sql in commands {
                shell.run(&sql).await?;
            }
            for path in files {
                shell.run(&session::read_script(&path)?).await?;
            }
            Ok::<_, DataFusionError>(())
        });
    }
    while let Some(outcome) = sessions.join_next().await {
        outcome.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??;
    }
    Ok(())
}
