//! Counters of what ran where, for each job and for the process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A reading of the counters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    pub launches: u64,
    pub bytes_to_device: u64,
    pub bytes_from_device: u64,
    /// Steps that were meant for the GPU and were done on the CPU instead.
    pub fallbacks: u64,
}

/// The counters of all jobs since the process started. Reading them touches no GPU.
pub fn totals() -> Stats {
    TOTALS.read()
}

pub(super) static TOTALS: Counters = Counters::new();

#[derive(Clone, Copy)]
pub(super) enum Counter {
    Launches,
    BytesToDevice,
    BytesFromDevice,
    Fallbacks,
}

#[derive(Debug)]
pub(super) struct Counters([AtomicU64; 4]);

impl Counters {
    pub(super) const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; 4])
    }

    pub(super) fn add(&self, counter: Counter, amount: usize) {
        self.0[counter as usize].fetch_add(amount as u64, Relaxed);
    }

    pub(super) fn read(&self) -> Stats {
        let get = |counter: Counter| self.0[counter as usize].load(Relaxed);
        Stats {
            launches: get(Counter::Launches),
            bytes_to_device: get(Counter::BytesToDevice),
            bytes_from_device: get(Counter::BytesFromDevice),
            fallbacks: get(Counter::Fallbacks),
        }
    }
}
