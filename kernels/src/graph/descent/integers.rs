//! Products of images in 16-bit integers, of which a processor with VNNI takes twice as many at a time
//! as of floats. Rows are read where they lie, and a tile's product with itself is computed by halves.

use bytemuck::{Pod, Zeroable};

const LINE: usize = 32;
/// The rows of a block, on each side.
const BLOCK: usize = 4;
/// Each row is scaled to this norm, so no value or product overflows.
const NORM: f32 = 32_000.0;
/// Three standard deviations of a product's error, relative to the two norms.
pub(super) const ERROR: f32 = 4e-5;

#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Line([i16; LINE]);

/// Rows of one length, padded to whole lines and blocks. Only a processor that can multiply them has one.
pub(super) struct Integers {
    lines: Vec<Line>,
    row_lines: usize,
    rows: usize,
}

impl Integers {
    pub fn new(dim: usize) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        let is_fast = is_x86_feature_detected!("avx512vnni");
        #[cfg(not(target_arch = "x86_64"))]
        let is_fast = false;
        is_fast.then(|| Self {
            lines: Vec::new(),
            row_lines: dim.div_ceil(LINE),
            rows: 0,
        })
    }

    pub fn resize(&mut self, rows: usize) {
        self.rows = rows;
        (self.lines).resize(
            rows.next_multiple_of(BLOCK) * self.row_lines,
            Line::zeroed(),
        );
    }

    /// Rounds a row with this squared norm, and returns what its integers must be multiplied by.
    #[inline(always)]
    pub fn write(&mut self, row: usize, values: &[f32], squared: f32) -> f32 {
        // Adding this leaves the nearest integer in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let scale = squared.sqrt().max(1e-12) / NORM;
        let (to, gain) = (
            &mut self.lines[row * self.row_lines..][..self.row_lines],
            1.0 / scale,
        );
        for (to, value) in bytemuck::cast_slice_mut::<_, i16>(to)
            .iter_mut()
            .zip(values)
        {
            *to = (value * gain + ROUNDER).to_bits() as i16;
        }
        scale
    }

    /// Writes each row's products with `others` to the start of its share of `products`, which has room for
    /// whole blocks of them.
    pub fn multiply(&self, others: &Self, products: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `new` found the instructions.
        unsafe {
            x86::multiply(self, others, products)
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (others, products);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::array::from_fn;
    use std::mem::transmute;

    use super::{BLOCK, Integers, Line};

    #[target_feature(enable = "avx512f,avx512vnni")]
    pub(super) fn multiply(left: &Integers, right: &Integers, products: &mut [f32]) {
        let (stride, len) = (products.len() / left.rows, BLOCK * left.row_lines);
        let is_square = std::ptr::eq(left, right);
        let transposed = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        let mut store = |block: __m512, row: usize, column: usize| {
            // SAFETY: both are 16 floats.
            let block = unsafe { transmute::<__m512, [[f32; BLOCK]; BLOCK]>(block) };
            for (row, sums) in (BLOCK * row..left.rows).zip(block) {
                products[row * stride + BLOCK * column..][..BLOCK].copy_from_slice(&sums);
            }
        };
        for (row, a) in left.lines.chunks_exact(len).enumerate() {
            let columns = right.lines.chunks_exact(len).enumerate();
            for (column, b) in columns.take(if is_square { row + 1 } else { usize::MAX }) {
                let block = _mm512_cvtepi32_ps(block(a, b));
                store(block, row, column);
                if is_square {
                    store(_mm512_permutexvar_ps(transposed, block), column, row);
                }
            }
        }
    }

    /// The products of four rows with four, row by row.
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn block(a: &[Line], b: &[Line]) -> __m512i {
        let lines = a.len() / BLOCK;
        let a: [_; BLOCK] = from_fn(|row| &a[row * lines..][..lines]);
        let b: [_; BLOCK] = from_fn(|row| &b[row * lines..][..lines]);
        // SAFETY: both are 64 bytes of integers.
        let load = |line: Line| unsafe { transmute::<Line, __m512i>(line) };
        let mut sums = [[_mm512_setzero_si512(); BLOCK]; BLOCK];
        for line in 0..lines {
            let right = [
                load(b[0][line]),
                load(b[1][line]),
                load(b[2][line]),
                load(b[3][line]),
            ];
            for (sums, a) in sums.iter_mut().zip(a) {
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = _mm512_dpwssd_epi32(*sum, load(a[line]), right);
                }
            }
        }
        // Each step adds neighbouring lanes, and packs two registers into one.
        let words =
            |x, y| _mm512_add_epi32(_mm512_unpacklo_epi32(x, y), _mm512_unpackhi_epi32(x, y));
        let pairs =
            |x, y| _mm512_add_epi32(_mm512_unpacklo_epi64(x, y), _mm512_unpackhi_epi64(x, y));
        let quarters = |x, y| {
            _mm512_add_epi32(
                _mm512_shuffle_i32x4::<0x88>(x, y),
                _mm512_shuffle_i32x4::<0xdd>(x, y),
            )
        };
        let row = |sums: [__m512i; BLOCK]| pairs(words(sums[0], sums[1]), words(sums[2], sums[3]));
        quarters(
            quarters(row(sums[0]), row(sums[1])),
            quarters(row(sums[2]), row(sums[3])),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_are_within_their_error() {
        let (rows, dim, stride) = (7, 70, 8);
        let values = Vec::from_iter(
            (0..rows * dim).map(|at| (at as f32).powi(2).sin() * (1 + at / dim) as f32),
        );
        let values = Vec::from_iter(values.chunks(dim));
        let product = |a: usize, b: usize| {
            values[a]
                .iter()
                .zip(values[b])
                .map(|(x, y)| x * y)
                .sum::<f32>()
        };
        let (Some(mut left), Some(mut right)) = (Integers::new(dim), Integers::new(dim)) else {
            return;
        };
        let [scales, _] = [&mut left, &mut right].map(|integers| {
            integers.resize(rows);
            Vec::from_iter((0..rows).map(|row| integers.write(row, values[row], product(row, row))))
        });
        for others in [&left, &right] {
            let mut products = vec![f32::NAN; rows * stride];
            left.multiply(others, &mut products);
            for (a, b) in (0..rows * rows).map(|pair| (pair / rows, pair % rows)) {
                let error = products[a * stride + b] * scales[a] * scales[b] - product(a, b);
                assert!(error.abs() < 2.0 * ERROR * (product(a, a) * product(b, b)).sqrt());
            }
        }
    }
}
