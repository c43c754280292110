//! Vector indexes: tables that hold their rows in immutable segments, ready to be searched.
//!
//! An [`Index`](current::Index) has a current [`Snapshot`], which a statement keeps while it runs. A change
//! makes the next snapshot from mostly the same segments, and commits it through [`storage`].

pub(crate) mod base;
mod change;
#[cfg(feature = "proto")]
pub(crate) mod codec;
mod current;
mod definition;
pub(crate) mod factory;
mod formula;
mod handle;
pub(crate) mod listing;
mod part;
pub(crate) mod scan;
mod search;
mod selection;
mod share;
pub(crate) mod snapshot;
mod statements;
pub(crate) mod storage;
mod table;
pub(crate) mod write;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;

pub(crate) use base::IndexBase;
pub(crate) use formula::Formula;
pub use handle::{SearchHandle, SearchOptions};
pub(crate) use search::IndexFinder;
pub(crate) use table::{IndexTable, metric_of};

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    let factories = builder.table_factories().get_or_insert_default();
    factories.insert(
        factory::FORMAT.to_owned(),
        Arc::new(factory::Factory::default()),
    );
    listing::register(builder);
    statements::register(builder);
}
