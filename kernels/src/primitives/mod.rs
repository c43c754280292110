//! Building blocks that several algorithms share.

pub mod buckets;
pub(crate) mod distribute;
pub mod group;
pub mod partial_sort;
pub mod product;
pub mod rows;
mod shuffle;
pub mod sort;

pub(crate) use shuffle::Shuffle;

/// Asks for the cache line one page past `value`. The processor's own prefetching stops at a page's end.
#[inline(always)]
pub(crate) fn prefetch_next_page<T>(value: &T) {
    prefetch(std::ptr::from_ref(value).cast::<u8>().wrapping_add(4096));
}

/// Asks for a cache line that will soon be read.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
