//! The CPU's operand, and its product with a few queries.
//!
//! Columns are halves, in panels of 16 that are stored value by value. The product reads them in place,
//! and reads each query where it lies. A general matrix product would first copy both, which for lists
//! this short costs as much as the multiplying, and would read twice the bytes for a single query.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::Result;
use crate::device::Job;
use crate::index::layout::ALIGNMENT;

const PANEL: usize = ALIGNMENT;
/// Biases are padded to a multiple of this.
pub(super) const PADDING: usize = 256;

type Line = [f16; PANEL];

pub(crate) struct Panels {
    dim: usize,
    lines: Vec<Line>,
    /// What each column adds to its products. NaN for padding.
    pub(super) biases: Vec<f32>,
}

impl Panels {
    /// `write(scratch, column, values)` gives a column's values and returns its bias.
    pub(super) fn new<S: Default>(
        job: &Job,
        dim: usize,
        columns: usize,
        write: impl Fn(&mut S, usize, &mut [f16]) -> f32 + Sync,
    ) -> Result<Self> {
        let mut lines: Vec<Line> = bytemuck::zeroed_vec(columns.div_ceil(PANEL) * dim);
        let mut biases = vec![f32::NAN; columns.next_multiple_of(PADDING)];
        let panels = lines
            .par_chunks_mut(dim)
            .zip(biases.par_chunks_mut(PANEL))
            .enumerate();
        let start = || (S::default(), vec![f16::ZERO; dim]);
        panels.with_min_len(16).try_for_each_init(
            start,
            |(scratch, values), (panel, (lines, biases))| {
                for (lane, column) in (panel * PANEL..columns).take(PANEL).enumerate() {
                    biases[lane] = write(scratch, column, values);
                    lines
                        .iter_mut()
                        .zip(&*values)
                        .for_each(|(line, &value)| line[lane] = value);
                }
                job.check()
            },
        )?;
        Ok(Self { dim, lines, biases })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.lines[..]) + size_of_val(&self.biases[..])
    }

    /// The columns, with the last panel's padding.
    pub(super) fn columns(&self) -> Range<usize> {
        0..self.lines.len() / self.dim * PANEL
    }

    /// Writes each query's products with `columns`, which are whole panels, to the start of its share of
    /// `products`.
    pub(super) fn multiply(&self, queries: &[&[f32]], columns: Range<usize>, products: &mut [f32]) {
        let (dim, width) = (self.dim, products.len() / queries.len());
        let lines = &self.lines[columns.start / PANEL * dim..columns.end / PANEL * dim];
        assert!(width >= columns.len() && queries.iter().all(|query| query.len() == dim));
        let product = Product {
            queries,
            lines,
            dim,
            width,
            products,
        };
        #[cfg(target_arch = "x86_64")]
        // SAFETY: each form is called only if the processor has its instructions.
        unsafe {
            if is_x86_feature_detected!("avx512f") {
                return x86::avx512(product);
            }
            if is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
                return x86::avx(product);
            }
        }
        // SAFETY: arrays need no special instructions.
        unsafe { product.run::<[f32; PANEL], 1>() }
    }
}

/// A value for each column of a panel. Every method needs the instructions of its type.
trait Lanes: Copy {
    unsafe fn splat(value: f32) -> Self;
    unsafe fn widen(line: &Line) -> Self;
    /// `self` + `a` × `b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    fn to_array(self) -> [f32; PANEL];
}

struct Product<'a> {
    queries: &'a [&'a [f32]],
    lines: &'a [Line],
    dim: usize,
    width: usize,
    products: &'a mut [f32],
}

impl Product<'_> {
    /// Covers the product with blocks of up to 6 queries and `PANELS` panels, whose sums fill the registers.
    #[inline(always)]
    unsafe fn run<L: Lanes, const PANELS: usize>(mut self) {
        let (panels, mut panel) = (self.lines.len() / self.dim, 0);
        while panel < panels {
            // SAFETY: the caller vouches for the instructions.
            panel += unsafe {
                match panels - panel {
                    left if left >= PANELS => self.strip::<L, PANELS>(panel),
                    2.. => self.strip::<L, 2>(panel),
                    _ => self.strip::<L, 1>(panel),
                }
            };
        }
    }

    #[inline(always)]
    unsafe fn strip<L: Lanes, const PANELS: usize>(&mut self, panel: usize) -> usize {
        let mut query = 0;
        while query < self.queries.len() {
            // SAFETY: the caller vouches for the instructions.
            query += unsafe {
                match self.queries.len() - query {
                    6.. => self.block::<L, 6, PANELS>(query, panel),
                    4.. => self.block::<L, 4, PANELS>(query, panel),
                    2.. => self.block::<L, 2, PANELS>(query, panel),
                    _ => self.block::<L, 1, PANELS>(query, panel),
                }
            };
        }
        PANELS
    }

    #[inline(always)]
    unsafe fn block<L: Lanes, const QUERIES: usize, const PANELS: usize>(
        &mut self,
        query: usize,
        panel: usize,
    ) -> usize {
        let dim = self.dim;
        let lines = &self.lines[panel * dim..][..PANELS * dim];
        let queries: [&[f32]; QUERIES] =
            std::array::from_fn(|index| &self.queries[query + index][..dim]);
        // SAFETY: the caller vouches for the instructions, and the slices above have the lengths read.
        unsafe {
            let mut sums = [[L::splat(0.0); PANELS]; QUERIES];
            for k in 0..dim {
                let mut columns = [L::splat(0.0); PANELS];
                for (index, column) in columns.iter_mut().enumerate() {
                    *column = L::widen(lines.get_unchecked(index * dim + k));
                }
                if query == 0 {
                    // The next strip, at the pace at which this one is read.
                    for line in (0..PANELS).step_by(2) {
                        crate::primitives::prefetch(
                            lines.as_ptr().wrapping_add(PANELS * (dim + k) + line),
                        );
                    }
                }
                for (sums, query) in sums.iter_mut().zip(queries) {
                    let value = L::splat(*query.get_unchecked(k));
                    for (sum, column) in sums.iter_mut().zip(columns) {
                        *sum = sum.add_product(value, column);
                    }
                }
            }
            for (index, sums) in sums.iter().enumerate() {
                let to = &mut self.products[(query + index) * self.width + panel * PANEL..]
                    [..PANELS * PANEL];
                for (to, sum) in to.as_chunks_mut().0.iter_mut().zip(sums) {
                    *to = sum.to_array();
                }
            }
        }
        QUERIES
    }
}

impl Lanes for [f32; PANEL] {
    unsafe fn splat(value: f32) -> Self {
        [value; PANEL]
    }
    unsafe fn widen(line: &Line) -> Self {
        let mut values = [0.0; PANEL];
        line.convert_to_f32_slice(&mut values);
        values
    }
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + a[lane] * b[lane])
    }
    fn to_array(self) -> [f32; PANEL] {
        self
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Lanes, Line, PANEL, Product};

    #[target_feature(enable = "avx512f")]
    pub(super) fn avx512(product: Product<'_>) {
        // SAFETY: the features are enabled.
        unsafe { product.run::<__m512, 4>() }
    }

    #[target_feature(enable = "fma,f16c")]
    pub(super) fn avx(product: Product<'_>) {
        // SAFETY: the features are enabled.
        unsafe { product.run::<[__m256; 2], 1>() }
    }

    impl Lanes for __m512 {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the caller vouches for the instructions, here and below.
            unsafe { _mm512_set1_ps(value) }
        }
        #[inline(always)]
        unsafe fn widen(line: &Line) -> Self {
            // SAFETY: as above.
            unsafe { _mm512_cvtph_ps(bytemuck::cast(*line)) }
        }
        #[inline(always)]
        unsafe fn add_product(self, a: Self, b: Self) -> Self {
            // SAFETY: as above.
            unsafe { _mm512_fmadd_ps(a, b, self) }
        }
        #[inline(always)]
        fn to_array(self) -> [f32; PANEL] {
            // SAFETY: both are 16 floats.
            unsafe { transmute(self) }
        }
    }

    impl Lanes for [__m256; 2] {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the caller vouches for the instructions, here and below.
            unsafe { [_mm256_set1_ps(value); 2] }
        }
        #[inline(always)]
        unsafe fn widen(line: &Line) -> Self {
            let [low, high]: [__m128i; 2] = bytemuck::cast(*line);
            // SAFETY: as above.
            unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
        }
        #[inline(always)]
        unsafe fn add_product(self, a: Self, b: Self) -> Self {
            // SAFETY: as above.
            unsafe {
                [
                    _mm256_fmadd_ps(a[0], b[0], self[0]),
                    _mm256_fmadd_ps(a[1], b[1], self[1]),
                ]
            }
        }
        #[inline(always)]
        fn to_array(self) -> [f32; PANEL] {
            bytemuck::cast(self)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Placement;

    #[test]
    fn every_form_gives_the_product() {
        let (dim, width) = (5, 7 * PANEL);
        let value = |a: usize, k: usize| ((7 * a + 3 * k * k) % 23) as f32 - 11.0;
        let write = |_: &mut (), column, values: &mut [f16]| {
            (0..dim).for_each(|k| values[k] = f16::from_f32(value(column, k)));
            0.0
        };
        let panels = Panels::new(&Job::on(Placement::Cpu), dim, width, write).unwrap();
        let mut forms: Vec<unsafe fn(Product<'_>)> = vec![|product| {
            // SAFETY: arrays need no special instructions.
            unsafe { product.run::<[f32; PANEL], 1>() }
        }];
        #[cfg(target_arch = "x86_64")]
        {
            forms.extend(
                is_x86_feature_detected!("avx512f")
                    .then_some(x86::avx512 as unsafe fn(Product<'_>)),
            );
            forms.extend(
                is_x86_feature_detected!("fma").then_some(x86::avx as unsafe fn(Product<'_>)),
            );
        }
        for (form, count) in forms.into_iter().flat_map(|form| [(form, 9), (form, 11)]) {
            let queries = Vec::from_iter(
                (0..count).map(|query| Vec::from_iter((0..dim).map(|k| value(query + 200, k + 1)))),
            );
            let (queries, mut products) = (
                Vec::from_iter(queries.iter().map(Vec::as_slice)),
                vec![0.0; count * width],
            );
            // SAFETY: the processor has the form's instructions.
            unsafe {
                form(Product {
                    queries: &queries,
                    lines: &panels.lines,
                    dim,
                    width,
                    products: &mut products,
                })
            };
            for (index, product) in products.into_iter().enumerate() {
                let terms = (0..dim).map(|k| queries[index / width][k] * value(index % width, k));
                assert_eq!(product, terms.sum::<f32>());
            }
        }
    }
}
