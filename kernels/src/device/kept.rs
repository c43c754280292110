//! Device memory that is kept between queries, and gives way to newer work.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Budget;

static SLOTS: Mutex<Vec<Weak<dyn Evictable>>> = Mutex::new(Vec::new());
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// A place for a value that owns device memory. While nobody is using the value, an allocation that
/// would otherwise be refused drops it. The least recently used goes first.
pub struct Kept<T>(Arc<Slot<T>>);

struct Slot<T>(Mutex<Option<Held<T>>>);

struct Held<T> {
    value: Arc<T>,
    bytes: usize,
    budget: Budget,
    last_used: u64,
}

trait Evictable: Send + Sync {
    /// When the value was last used and its size, if it is idle and is charged to `budget` (or to any).
    fn idle(&self, budget: Option<&Budget>) -> Option<(u64, usize)>;
    fn evict(&self);
}

impl<T: Send + Sync> Evictable for Slot<T> {
    fn idle(&self, budget: Option<&Budget>) -> Option<(u64, usize)> {
        let slot = self.0.lock();
        let held = slot.as_ref()?;
        let is_charged = budget.is_none_or(|budget| budget.shares_account(&held.budget));
        (is_charged && Arc::strong_count(&held.value) == 1).then_some((held.last_used, held.bytes))
    }

    fn evict(&self) {
        let held = self.0.lock().take();
        drop(held);
    }
}

impl<T: Send + Sync + 'static> Default for Kept<T> {
    fn default() -> Self {
        let slot = Arc::new(Slot(Mutex::new(None)));
        let mut slots = SLOTS.lock();
        if slots.len() == slots.capacity() {
            slots.retain(|slot| slot.strong_count() > 0);
            // With room for as many again, the sweeps cost a constant for each slot.
            let live = slots.len();
            slots.reserve(live);
        }
        slots.push(Arc::downgrade(&slot) as Weak<dyn Evictable>);
        Self(slot)
    }
}

impl<T> Kept<T> {
    /// The value, which stays for as long as it is held. Its holder must not let go while kernels that
    /// read it are unordered with the streams that own its buffers.
    pub fn get(&self) -> Option<Arc<T>> {
        let mut slot = self.0.0.lock();
        let held = slot.as_mut()?;
        held.last_used = CLOCK.fetch_add(1, Relaxed);
        Some(Arc::clone(&held.value))
    }

    /// Keeps a value whose `bytes` are charged to `budget`.
    pub fn put(&self, value: T, bytes: usize, budget: &Budget) -> Arc<T> {
        let value = Arc::new(value);
        *self.0.0.lock() = Some(Held {
            value: Arc::clone(&value),
            bytes,
            budget: budget.clone(),
            last_used: CLOCK.fetch_add(1, Relaxed),
        });
        value
    }

    /// The size of the value, or zero if there is none.
    pub fn bytes(&self) -> usize {
        self.0.0.lock().as_ref().map_or(0, |held| held.bytes)
    }
}

fn slots() -> Vec<Arc<dyn Evictable>> {
    SLOTS.lock().iter().filter_map(Weak::upgrade).collect()
}

/// What eviction could free in `budget`, or in all budgets.
pub(super) fn idle_bytes(budget: Option<&Budget>) -> usize {
    let slots = slots();
    let idle = slots.iter().filter_map(|slot| slot.idle(budget));
    idle.map(|(_, bytes)| bytes).sum()
}

/// Drops the least recently used idle value in `budget`, or in any, and says whether there was one.
pub(super) fn evict_one(budget: Option<&Budget>) -> bool {
    let idle = (slots().into_iter()).filter_map(|slot| Some((slot.idle(budget)?.0, slot)));
    let oldest = idle.min_by_key(|(last_used, _)| *last_used);
    oldest.map(|(_, slot)| slot.evict()).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_idle_value_of_the_budget_goes_first() {
        let (budget, other) = (Budget::default(), Budget::default());
        let [foreign, busy, used, old] = [(); 4].map(|()| Kept::default());
        foreign.put((), 1, &other);
        let _in_use = busy.put((), 2, &budget);
        used.put((), 4, &budget);
        old.put((), 8, &budget);
        used.get();
        assert_eq!(idle_bytes(Some(&budget)), 12);
        assert!(evict_one(Some(&budget)));
        assert_eq!((used.bytes(), old.bytes()), (4, 0));
        assert!(evict_one(Some(&budget)) && !evict_one(Some(&budget)));
        assert_eq!((foreign.bytes(), busy.bytes()), (1, 2));
    }
}
