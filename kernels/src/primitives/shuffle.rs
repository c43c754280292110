//! A fixed order in which to sample things.

use std::ops::Range;

/// Visits `count` things so that every prefix is an even sample of them all, however they were
/// sorted: step `i` is at `i * stride % count`, with the stride near the golden section.
#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Shuffle {
    first: u32,
    count: u32,
    stride: u32,
}

impl Shuffle {
    pub fn new(range: Range<usize>) -> Self {
        let count = range.len().max(1) as u32;
        let mut stride = (f64::from(count) * 0.618_033_988_749_895) as u32;
        while gcd(stride, count) != 1 {
            stride += 1;
        }
        Self {
            first: range.start as u32,
            count,
            stride,
        }
    }

    pub fn at(&self, step: usize) -> usize {
        self.first as usize + step * self.stride as usize % self.count as usize
    }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
