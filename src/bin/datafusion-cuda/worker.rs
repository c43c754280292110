//! `--worker`: serves other sessions' tasks.

use std::io::{self, Write};

use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{CudaOptions, Placement};
use datafusion_cuda_kernels::device::Gpu;
use tokio::net::TcpListener;

/// Prints the worker's URL once it is ready, and runs until the process is stopped.
pub async fn run(context: &SessionContext, address: &str) -> Result<()> {
    let listener = match address.parse::<u16>() {
        Ok(port) => TcpListener::bind(("127.0.0.1", port)).await,
        Err(_) => TcpListener::bind(address).await,
    };
    let listener =
        listener.map_err(|error| exec_datafusion_err!("cannot listen on {address}: {error}"))?;
    let options = context
        .copied_config()
        .options()
        .extensions
        .get::<CudaOptions>()
        .cloned();
    let device = start_device(&options.unwrap_or_default())?;
    writeln!(
        io::stdout(),
        "http://{} is listening, on {device}",
        listener.local_addr()?
    )?;
    datafusion_cuda::distributed::serve(context, listener).await
}

/// A worker that was told to use a GPU does not start without it.
fn start_device(options: &CudaOptions) -> Result<String> {
    if options.device() == Placement::Cpu {
        return Ok("the CPU".to_owned());
    }
    match Gpu::get() {
        Ok(gpu) => Ok(format!("GPU {}, {}", gpu.info().ordinal, gpu.info().name)),
        Err(error) if options.device() == Placement::Gpu || options.ordinal().is_some() => {
            exec_err!("{error}")
        }
        Err(error) => Ok(format!("the CPU: {error}")),
    }
}
