//! GPU-accelerated analytics for [Apache DataFusion](datafusion).
//!
//! Register the extension in one of three ways, then write SQL:
//!
//! - [`session_context`] makes a new context.
//! - [`SessionStateBuilderExt::with_cuda`] fits into an engine's own set-up.
//! - [`register`] adds to a context that exists.
//!
//! Registering touches no GPU, and every function also runs on the CPU. [`CudaOptions`] holds the
//! `cuda.*` settings, and [`sql_reference`] describes the functions.

#![deny(unsafe_code)]

mod boosting;
mod config;
mod distance;
mod execution;
mod graph;
mod neighbors;
mod percentile;
mod planner;
mod reference;
mod session;
mod status;
mod vector;

pub use config::{CudaOptions, parse_size};
pub use datafusion_cuda_kernels::device::Placement;
pub use reference::sql_reference;
pub use session::{SessionStateBuilderExt, register, session_context};
