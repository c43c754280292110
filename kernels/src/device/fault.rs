//! Makes calls into the driver fail on purpose, so that tests can see what follows.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::{Error, Result};

static IS_ARMED: AtomicBool = AtomicBool::new(false);
static PLAN: Mutex<Option<Plan>> = Mutex::new(None);

/// A kind of call that can fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Allocation,
    Pinning,
    Copy,
    Launch,
}

struct Plan {
    call: Call,
    failing: std::ops::Range<usize>,
    seen: usize,
}

/// While this lives, chosen calls fail in the whole process, and `Auto` tries the GPU however small
/// the work. There may be only one at a time.
pub struct Fault(());

impl Fault {
    /// Fails the calls of a kind whose numbers, from 0, are in `failing`.
    pub fn arm(call: Call, failing: std::ops::Range<usize>) -> Self {
        let seen = 0;
        let old = PLAN.lock().replace(Plan {
            call,
            failing,
            seen,
        });
        assert!(old.is_none(), "a fault is armed already");
        IS_ARMED.store(true, Relaxed);
        Self(())
    }

    /// The calls of its kind so far, failed or not.
    pub fn calls(&self) -> usize {
        PLAN.lock().as_ref().map_or(0, |plan| plan.seen)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        IS_ARMED.store(false, Relaxed);
        *PLAN.lock() = None;
    }
}

pub(super) fn is_armed() -> bool {
    IS_ARMED.load(Relaxed)
}

/// Counts a call, and gives the error that the driver would if it is to fail.
pub(super) fn check(call: Call) -> Result<()> {
    if !is_armed() {
        return Ok(());
    }
    let mut plan = PLAN.lock();
    let Some(plan) = plan.as_mut().filter(|plan| plan.call == call) else {
        return Ok(());
    };
    plan.seen += 1;
    match call {
        _ if !plan.failing.contains(&(plan.seen - 1)) => Ok(()),
        Call::Allocation => Err(Error::OutOfMemory {
            requested: 1,
            available: 0,
            limit: "an injected fault",
        }),
        _ => Err(Error::Driver("an injected fault".into())),
    }
}
