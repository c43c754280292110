//! Gradient-boosted trees: training, LightGBM's model text, and prediction.
//!
//! A model depends only on the rows and the options. Every sum over rows is in fixed point, bins
//! come from a sample chosen by hashing, and both devices do the same floating-point steps.

mod bins;
mod cache;
mod chunk;
mod cpu;
mod forest;
mod gpu;
mod loss;
mod model;
mod options;
mod read;
mod split;
mod table;
mod train;
mod tree;
mod write;

pub use forest::{Forest, Scorer};
pub use loss::Objective;
pub use model::{Feature, Link, Model, Rule, Split, Summary, Tree};
pub use options::{Form, Options};
pub use table::Table;
pub use train::{Training, progress, train};

pub(crate) fn programs() -> Vec<crate::device::Program> {
    [
        gpu::programs(),
        vec![forest::program(true, true), forest::program(false, false)],
    ]
    .concat()
}
