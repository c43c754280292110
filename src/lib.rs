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
//!
//! Without SQL, [`expr_fn`] builds calls to the functions, and [`DataFrameExt`] joins and searches.

#![deny(unsafe_code)]

mod advice;
mod boosting;
#[cfg(feature = "proto")]
mod codec;
mod config;
mod dataframe;
mod distance;
#[cfg(feature = "distributed")]
pub mod distributed;
mod execution;
pub mod expr_fn;
pub mod files;
mod graph;
mod index;
mod layout;
mod metrics;
mod neighbors;
mod percentile;
mod planner;
mod reference;
pub mod script;
mod session;
#[cfg(feature = "slt")]
pub mod slt;
mod status;
mod table;
mod vector;
mod vector_files;

#[cfg(feature = "proto")]
pub use codec::{LogicalCodec, PhysicalCodec};
pub use config::{CudaOptions, parse_size};
pub use dataframe::{DataFrameExt, NeighborOptions};
pub use datafusion_cuda_kernels::device::Placement;
pub use index::{SearchHandle, SearchOptions};
pub use reference::sql_reference;
pub use session::{SessionStateBuilderExt, register, session_context};
