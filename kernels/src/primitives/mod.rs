//! Building blocks that several algorithms share.

pub mod group;
pub mod partial_sort;
pub mod product;
pub mod rows;
pub mod sort;
