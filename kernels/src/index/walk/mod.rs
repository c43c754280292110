//! The graph walk (CAGRA): a search that follows links from row to row, nearest first.
//!
//! A query keeps a sorted list of the best columns that it has met. It starts from columns of its nearest
//! clusters. In each step it takes the best few *parents* that it has not yet left from, and scores those of
//! their links that it has not met. It ends when it has left from every column of its list, so the list's
//! size sets both the recall and the cost.

mod cpu;
mod links;
mod plan;
mod prune;
mod sizes;

pub(super) use cpu::Walker;
pub(super) use links::{DEGREE, Links};
pub(crate) use prune::programs;
pub(super) use sizes::Sizes;

/// The links of an index, and what was learnt about walking them.
pub(crate) struct Graph {
    pub(super) links: Links,
    pub(super) sizes: Sizes,
}

/// One walk of a batch of queries.
#[derive(Clone, Copy)]
pub(super) struct Walk<'a> {
    pub links: &'a Links,
    /// The columns that a list holds.
    pub size: usize,
    /// Matches come from this many of them. A query with fewer than k eligible there has no answer.
    pub window: usize,
    /// For each query, a column that it must not meet.
    pub hidden: Option<&'a [u32]>,
    /// Whether the time goes on waiting for each step, as it does for a few queries on a GPU.
    pub is_urgent: bool,
}

impl Walk<'_> {
    /// The parents of a step. More make fewer steps, but waste more on columns that later drop out.
    pub fn parents(&self) -> usize {
        (self.size / 24).clamp(if self.is_urgent { 8 } else { 4 }, 512)
    }

    /// The nearest clusters whose columns share the first step, out of `lists`.
    pub fn depth(&self, lists: usize) -> usize {
        (2 * self.parents()).min(32).min(lists)
    }
}
