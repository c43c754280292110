//! Writing to a slab around the CPU's caches.
//!
//! An ordinary store first reads the line that it overwrites. Only the GPU will read a slab, so
//! that read wastes a third of the memory traffic, which is what limits uploads from many threads.

use bytemuck::Pod;

/// Values are made in a buffer of up to this size, which stays in the first-level cache.
pub(super) const STAGE_BYTES: usize = 8 << 10;

/// Fills `slab` by calling `fill(start, part)` on parts of about `part_bytes`, in whole rows.
pub(super) fn fill_around<T: Pod>(
    slab: &mut [T],
    row: usize,
    part_bytes: usize,
    mut fill: impl FnMut(usize, &mut [T]),
) {
    let step = part_bytes.min(STAGE_BYTES) / size_of::<T>() / row.max(1) * row.max(1);
    if step == 0 || slab.len() < step {
        return fill(0, slab);
    }
    let mut stage = [0u128; STAGE_BYTES / 16];
    let stage = &mut bytemuck::cast_slice_mut::<_, u8>(&mut stage)[..step * size_of::<T>()];
    let stage: &mut [T] = bytemuck::cast_slice_mut(stage);
    for (index, part) in slab.chunks_mut(step).enumerate() {
        let stage = &mut stage[..part.len()];
        fill(index * step, stage);
        store(bytemuck::cast_slice(stage), bytemuck::cast_slice_mut(part));
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the fence. It orders the stores before any later use.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
fn store(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_stream_si256};

    #[target_feature(enable = "avx")]
    fn stream(from: &[u8], to: &mut [u8]) {
        let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(to);
        let (first, rest) = from.split_at(head.len());
        let (middle, last) = rest.split_at(size_of_val(body));
        head.copy_from_slice(first);
        tail.copy_from_slice(last);
        for (to, from) in body.iter_mut().zip(middle.chunks_exact(32)) {
            // SAFETY: both are 32 bytes long, `to` is aligned, and the caller fences.
            unsafe { _mm256_stream_si256(to, _mm256_loadu_si256(from.as_ptr().cast())) };
        }
    }
    match is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX.
        true => unsafe { stream(from, to) },
        false => to.copy_from_slice(from),
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn store(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
}

/// Fills `slab` with each of `words` mapped, in one pass whose reads overlap its writes.
#[inline(always)]
pub(super) fn map_around(words: &[u64], slab: &mut [u64], map: impl Fn(u64) -> u64 + Copy) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { map_around_avx2(words, slab, map) };
    }
    slab.iter_mut()
        .zip(words)
        .for_each(|(to, &word)| *to = map(word));
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn map_around_avx2(words: &[u64], slab: &mut [u64], map: impl Fn(u64) -> u64 + Copy) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u64, __m256i>(slab);
    let (first, rest) = words.split_at(head.len());
    let (middle, last) = rest.split_at(4 * body.len());
    let ends = head.iter_mut().zip(first).chain(tail.iter_mut().zip(last));
    ends.for_each(|(to, &word)| *to = map(word));
    for (to, from) in body.iter_mut().zip(middle.as_chunks::<4>().0) {
        crate::primitives::prefetch_next_page(from);
        let mapped = [map(from[0]), map(from[1]), map(from[2]), map(from[3])];
        // SAFETY: `to` is an aligned vector, and the fence follows.
        unsafe { _mm256_stream_si256(to, bytemuck::cast(mapped)) };
    }
    _mm_sfence();
}
