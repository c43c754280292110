//! What can go wrong, on either device.

use cudarc::driver::DriverError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The caller's data or arguments are at fault.
    #[error("{0}")]
    Invalid(String),
    #[error("the query was cancelled")]
    Cancelled,
    #[error("no usable GPU: {reason}. {remedy}")]
    Unavailable { reason: String, remedy: String },
    #[error(
        "out of GPU memory: {requested} more bytes are needed, but {limit} leaves {available}. \
         Raise cuda.memory_limit, free the GPU, or SET cuda.device = 'auto'"
    )]
    OutOfMemory {
        requested: usize,
        available: usize,
        limit: &'static str,
    },
    #[error("the {program} kernels did not compile: {log}")]
    Compile { program: &'static str, log: String },
    #[error("the CUDA driver reported {0}")]
    Driver(String),
}

impl Error {
    /// Whether the same work could still succeed on the CPU.
    pub fn is_device_fault(&self) -> bool {
        !matches!(self, Self::Invalid(_) | Self::Cancelled)
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Driver(match error.error_string() {
            Ok(text) => format!("{:?} ({})", error.0, text.to_string_lossy()),
            Err(_) => format!("{:?}", error.0),
        })
    }
}
