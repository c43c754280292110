//! Distances between vectors: of one pair, of many pairs, and of all pairs.
//!
//! To add a metric, give it a row in the table in `metric.rs`, a function in `formulas.rs` and a
//! struct in `metrics.cuh`. Everything then serves it, by the general paths.

mod embedding;
mod formulas;
pub mod gpu;
mod metric;
mod pair;
mod paired;
mod pairwise;
mod simd;

pub use embedding::Embedding;
pub use metric::{Metric, Order};
pub use paired::Pairs;
pub use pairwise::{Distances, Pairwise, Rows, centre};
