//! Caps on device memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Error, Result};

/// An account of device memory, with an optional cap. Clones share the account.
///
/// Every allocation is charged to its job's budget and to the GPU's own. A cap reserves nothing.
#[derive(Debug, Clone, Default)]
pub struct Budget {
    limit: Option<usize>,
    account: Arc<Account>,
}

#[derive(Debug, Default)]
struct Account {
    used: AtomicUsize,
    peak: AtomicUsize,
}

impl Budget {
    /// The same account under another cap.
    pub fn with_limit(&self, limit: Option<usize>) -> Self {
        Self {
            limit,
            account: Arc::clone(&self.account),
        }
    }

    pub fn limit(&self) -> Option<usize> {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.account.used.load(Relaxed)
    }

    /// The most that was in use at once, since the start or [`Self::restart_peak`].
    pub fn peak(&self) -> usize {
        self.account.peak.load(Relaxed)
    }

    pub fn restart_peak(&self) {
        self.account.peak.store(self.used(), Relaxed);
    }

    pub fn available(&self) -> usize {
        self.limit.unwrap_or(usize::MAX).saturating_sub(self.used())
    }

    pub(super) fn shares_account(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.account, &other.account)
    }

    /// Takes `bytes` until the charge is dropped. `name` says in an error whose cap this is.
    pub(super) fn charge(&self, bytes: usize, name: &'static str) -> Result<Charge> {
        let limit = self.limit.unwrap_or(usize::MAX);
        let fits = |used: usize| used.checked_add(bytes).filter(|&total| total <= limit);
        match self.account.used.fetch_update(Relaxed, Relaxed, fits) {
            Ok(used) => {
                self.account.peak.fetch_max(used + bytes, Relaxed);
                let account = Arc::clone(&self.account);
                Ok(Charge { account, bytes })
            }
            Err(used) => Err(Error::OutOfMemory {
                requested: bytes,
                available: limit.saturating_sub(used),
                limit: name,
            }),
        }
    }
}

pub(super) struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.used.fetch_sub(self.bytes, Relaxed);
    }
}
