//! The algorithms of datafusion-cuda on plain slices, each with a CPU and a GPU form.
//!
//! [`device`] finds the GPU, compiles kernels and moves data. Every algorithm takes a
//! [`Job`](device::Job), which says where it may run and records what it did.

pub mod boosting;
pub mod device;
pub mod digest;
pub mod distance;
mod error;
pub mod graph;
pub mod index;
pub mod neighbors;
pub mod primitives;
pub mod vectors;

pub use error::{Error, Result};

/// A specialisation of every kernel source, enough to show that each compiles.
pub fn programs() -> Vec<device::Program> {
    let lists: [Vec<device::Program>; _] = [
        // One line for each module that has kernels.
        distance::gpu::programs(),
        digest::programs(),
        neighbors::programs(),
        graph::programs(),
        index::programs(),
        boosting::programs(),
    ];
    lists.concat()
}
