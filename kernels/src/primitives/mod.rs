//! Building blocks that several algorithms share.

pub mod buckets;
mod distribute;
pub mod group;
pub mod partial_sort;
pub mod product;
pub mod rows;
pub mod sort;
