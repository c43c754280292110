//! Building blocks that several algorithms share.

pub mod product;
