//! Runs sqllogictest files.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion_cuda::slt;
use datafusion_cuda_kernels::device::totals;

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
    let before = totals().launches;
    slt::run_file(path, || args.open()).await?;
    let launches = totals().launches - before;
    if expect_gpu && launches == 0 && !may_skip_gpu {
        return exec_err!("no kernel was launched; if none should be, add the line `{NO_KERNEL}`");
    }
    Ok(launches)
}
