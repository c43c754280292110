//! The layer that every algorithm shares: finding the GPU, compiling, memory, copies and launches.
//!
//! A [`Job`] hands out [`Stream`]s. A stream allocates [`Buffer`]s, fills them through pinned
//! slabs, and launches the [`Kernel`]s of a [`Program`]. All calls into the driver are here.

mod budget;
mod cache;
#[doc(hidden)]
pub mod fault;
mod gpu;
mod job;
mod kept;
mod launch;
mod memory;
mod nvrtc;
mod pinned;
mod program;
mod stats;
mod stream;
mod transfer;
mod write_around;

pub use budget::Budget;
pub use gpu::{Gpu, GpuInfo};
pub use job::{Job, Placement};
pub use kept::Kept;
pub use launch::{Argument, Dims, Kernel, Launch};
pub use memory::{Buffer, DevicePtr};
pub use nvrtc::Nvrtc;
pub use program::{Program, Source};
pub use stats::{Stats, totals};
pub use stream::Stream;
pub use transfer::Appender;
