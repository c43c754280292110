//! Percentiles through t-digests.
//!
//! A [`Collector`] gathers rows on one device or the other. Whenever a group has many, they are
//! sorted and cut into a [`Digest`], and digests are merged in levels. At the end a group that was
//! never cut is answered exactly from its rows, and any other from the sum of its digests.
//!
//! Each cut at resolution M moves a rank by at most one cell of the arcsine scale,
//! π·√(p(1−p))/M. The resolutions in [`Spec`] keep the sum over all levels inside 1.5 cells of C.

mod collector;
mod cpu;
mod cut;
mod domain;
mod finish;
mod fold;
mod frame;
pub mod gpu;
mod intake;
mod java;
mod knots;
mod merge;
mod multiset;
mod piles;
mod query;
mod resume;
mod spec;
mod state;
mod store;

pub use collector::{Collector, Rows};
pub use domain::Domain;
pub use finish::Finished;
pub use frame::{Frame, Retention};
pub use knots::{Digest, Entry};
pub use spec::{CENTROIDS, DEFAULT_CENTROIDS, Output, Spec};
pub use state::{State, States};

use crate::device::Program;
use crate::primitives::rows::Layout;

pub(crate) fn programs() -> Vec<Program> {
    let cases = [
        (Domain::Float, 0),
        (Domain::Float, 1),
        (Domain::Integer256, 1),
    ];
    let of_case = |(domain, payload): (Domain, usize)| {
        gpu::programs(domain, Layout::new(domain.words(), payload))
    };
    cases.into_iter().flat_map(of_case).collect()
}
