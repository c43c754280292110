//! Runs DataFusion's futures for a Python thread, without the GIL and subject to Ctrl-C.

use std::panic::AssertUnwindSafe;
use std::process;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{exec_datafusion_err, internal_datafusion_err};
use futures::FutureExt;
use pyo3::Python;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::Result;

/// How long a signal may wait for its handler.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// DataFusion recurses over expressions, and an overflow would end the interpreter. Tokio's default
/// is too small for a sum of 3,000 terms. Pages that are not used cost nothing.
const STACK_BYTES: usize = 128 << 20;

/// A forked child has neither the threads nor the CUDA context, and would wait for ever.
pub fn refuse_a_fork() -> Result<()> {
    static OWNER: LazyLock<u32> = LazyLock::new(process::id);
    if *OWNER != process::id() {
        Err(exec_datafusion_err!(
            "this process was forked after datafusion_cuda had started its threads: \
             start it with multiprocessing's 'spawn' or 'forkserver' method"
        ))?;
    }
    Ok(())
}

/// The runtime that all contexts share.
pub fn handle() -> Result<&'static Handle> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    refuse_a_fork()?;
    match RUNTIME.get_or_init(|| {
        Builder::new_multi_thread()
            .enable_all()
            .thread_stack_size(STACK_BYTES)
            .build()
    }) {
        Ok(runtime) => Ok(runtime.handle()),
        Err(error) => Err(exec_datafusion_err!("cannot start threads: {error}").into()),
    }
}

/// Waits for `work`. If a signal's handler raises, as Ctrl-C's does, the work is cancelled.
pub fn wait<T: Send + 'static>(
    py: Python<'_>,
    work: impl Future<Output = datafusion::error::Result<T>> + Send + 'static,
) -> Result<T> {
    // The runtime's timers would not do: they stand still while all of its threads compute.
    let (sender, mut receiver) = mpsc::channel();
    let _task = {
        let _inside = handle()?.enter();
        SpawnedTask::spawn(async move { sender.send(AssertUnwindSafe(work).catch_unwind().await) })
    };
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_CHECK)) {
            Ok(Ok(outcome)) => return Ok(outcome?),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => {
                Err(internal_datafusion_err!(
                    "the query panicked, and standard error says where"
                ))?;
            }
        }
    }
}
