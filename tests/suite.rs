//! Runs one test body on each device, and proves that the GPU ran.

use std::fmt;
use std::process::{Command, Output};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{CudaOptions, Placement, SessionStateBuilderExt};
use datafusion_cuda_kernels::device::{Gpu, totals};
use libtest_mimic::{Arguments, Failed, Trial};
use parking_lot::Mutex;

pub type Result<T = ()> = std::result::Result<T, Failed>;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The device that a test is to use.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Device(Placement);

impl Device {
    pub const CPU: Self = Self(Placement::Cpu);
    pub const AUTO: Self = Self(Placement::Auto);
    pub const GPU: Self = Self(Placement::Gpu);

    pub fn is_gpu(self) -> bool {
        self == Self::GPU
    }

    pub fn context(self) -> SessionContext {
        self.context_with(SessionConfig::new(), RuntimeEnvBuilder::new())
    }

    pub fn context_with(self, config: SessionConfig, runtime: RuntimeEnvBuilder) -> SessionContext {
        let options = CudaOptions::default().with_device(self.0);
        SessionStateBuilder::new()
            .with_config(config.with_option_extension(options))
            .with_runtime_env(runtime.build_arc().unwrap())
            .with_default_features()
            .with_cuda()
            .build()
            .into()
    }

    /// The shell, set to this device, in the repository's root.
    pub fn shell(self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_datafusion-cuda"));
        command
            .current_dir(ROOT)
            .env("DATAFUSION_CUDA_DEVICE", self.to_string());
        command
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub struct Suite {
    trials: Vec<Trial>,
    has_gpu: bool,
}

impl Suite {
    pub fn new() -> Self {
        Self {
            trials: Vec::new(),
            has_gpu: Gpu::get().is_ok(),
        }
    }

    /// Adds a test that needs no GPU.
    pub fn test(&mut self, name: &str, body: impl AsyncFnOnce() -> Result + Send + 'static) {
        self.trials.push(Trial::test(name, || block_on(body())));
    }

    /// Adds `cpu::name`, and `gpu::name`, which must launch a kernel.
    pub fn on_each_device(
        &mut self,
        name: &str,
        body: impl AsyncFn(Device) -> Result + Clone + Send + 'static,
    ) {
        self.for_each_device(name, move |device| match device.is_gpu() {
            true => launching(body(device)),
            false => block_on(body(device)),
        });
    }

    /// Adds `gpu::name`, which must launch a kernel, and runs in a process of its own.
    pub fn alone_on_gpu(
        &mut self,
        name: &str,
        body: impl AsyncFnOnce() -> Result + Send + 'static,
    ) {
        let name = format!("gpu::{name}");
        let trial = Trial::test(name.clone(), move || match Arguments::from_args().exact {
            true => launching(body()),
            false => {
                let mut alone = Command::new(std::env::current_exe()?);
                stdout_of(alone.args(["--exact", &name])).map(drop)
            }
        });
        self.trials.push(trial.with_ignored_flag(!self.has_gpu));
    }

    /// As [`Self::on_each_device`], for a body that runs the shell and checks launches itself.
    pub fn for_each_device(
        &mut self,
        name: &str,
        body: impl Fn(Device) -> Result + Clone + Send + 'static,
    ) {
        for device in [Device::CPU, Device::GPU] {
            let body = body.clone();
            let trial = Trial::test(format!("{device}::{name}"), move || body(device));
            self.trials
                .push(trial.with_ignored_flag(device.is_gpu() && !self.has_gpu));
        }
    }

    pub fn run(self) -> ! {
        libtest_mimic::run(&Arguments::from_args(), self.trials).exit()
    }
}

fn launching(test: impl Future<Output = Result>) -> Result {
    // Launches are counted for the process, so GPU tests take turns.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let before = totals().launches;
    block_on(test)?;
    assert!(totals().launches > before, "no kernel ran");
    Ok(())
}

pub fn block_on(test: impl Future<Output = Result>) -> Result {
    tokio::runtime::Runtime::new()?.block_on(test)
}

/// Runs one statement and returns all of its rows.
pub async fn query(context: &SessionContext, sql: &str) -> Result<RecordBatch> {
    let frame = context.sql(sql).await?;
    let planned = frame.schema().inner().clone();
    let batches = frame.collect().await?;
    let schema = batches.first().map_or(planned, RecordBatch::schema);
    Ok(concat_batches(&schema, &batches)?)
}

/// Runs a command that must succeed, and returns its standard output.
pub fn stdout_of(command: &mut Command) -> Result<String> {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output()?;
    let (stdout, stderr) = (String::from_utf8(stdout)?, String::from_utf8(stderr)?);
    match status.success() {
        true => Ok(stdout),
        false => Err(format!("{stdout}{stderr}{status}").into()),
    }
}
