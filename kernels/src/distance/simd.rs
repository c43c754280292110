//! Loops and elementary functions written so that the compiler vectorises them.
//!
//! Everything here is inlined into a caller that is compiled once for each instruction set. The
//! number of lanes is fixed and nothing is fused, so every CPU and element type gives equal bits.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// Two AVX-512 registers of independent sums, which hides the latency of an addition.
const LANES: usize = 16;

/// An element type that formulas read in place.
pub(super) trait Float: Copy + Into<f64> {}
impl Float for f32 {}
impl Float for f64 {}

/// Combines each of the `N` terms over all pairs of values. `join` must have 0 as its identity.
#[inline(always)]
fn reduce<A: Float, B: Float, const N: usize>(
    a: &[A],
    b: &[B],
    terms: impl Fn(f64, f64) -> [f64; N],
    join: impl Fn(f64, f64) -> f64,
) -> [f64; N] {
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();
    let mut totals = [0.0; N];
    if !a_chunks.is_empty() {
        let mut lanes = [[0.0; LANES]; N];
        for (a, b) in a_chunks.iter().zip(b_chunks) {
            prefetch_after(a);
            prefetch_after(b);
            for lane in 0..LANES {
                let terms = terms(a[lane].into(), b[lane].into());
                for n in 0..N {
                    lanes[n][lane] = join(lanes[n][lane], terms[n]);
                }
            }
        }
        // Without this the compiler shapes the loop above after the scalar reduction below.
        for (total, lanes) in totals.iter_mut().zip(std::hint::black_box(lanes)) {
            let eight: [f64; 8] = std::array::from_fn(|i| join(lanes[i], lanes[i + 8]));
            let four: [f64; 4] = std::array::from_fn(|i| join(eight[i], eight[i + 4]));
            *total = join(join(four[0], four[2]), join(four[1], four[3]));
        }
    }
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        for (total, term) in totals.iter_mut().zip(terms(a.into(), b.into())) {
            *total = join(*total, term);
        }
    }
    totals
}

/// Asks for the memory some way past `chunk`, which usually holds a later row. The CPU's own
/// prefetcher stops at the end of each page; this reads a column 1.4 times as fast on a Xeon.
#[inline(always)]
fn prefetch_after<T>(chunk: &[T; LANES]) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..size_of_val(chunk) / 64 {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        const AHEAD_BYTES: usize = 4096;
        // SAFETY: a prefetch may name any address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(
                chunk
                    .as_ptr()
                    .wrapping_byte_add(AHEAD_BYTES + 64 * line)
                    .cast(),
            )
        };
    }
}

/// Sums each of the `N` terms over all pairs of values.
#[inline(always)]
pub(super) fn sums<A: Float, B: Float, const N: usize>(
    a: &[A],
    b: &[B],
    terms: impl Fn(f64, f64) -> [f64; N],
) -> [f64; N] {
    reduce(a, b, terms, |x, y| x + y)
}

/// Sums one term over all pairs of values.
#[inline(always)]
pub(super) fn sum<A: Float, B: Float>(a: &[A], b: &[B], term: impl Fn(f64, f64) -> f64) -> f64 {
    sums(
        a,
        b,
        #[inline(always)]
        |a, b| [term(a, b)],
    )[0]
}

/// The largest magnitude of a term, or NaN if any is NaN.
#[inline(always)]
pub(super) fn largest<A: Float, B: Float>(a: &[A], b: &[B], term: impl Fn(f64, f64) -> f64) -> f64 {
    a.as_chunks().0.iter().for_each(prefetch_after);
    b.as_chunks().0.iter().for_each(prefetch_after);
    // As integers, magnitudes keep their order and NaN lies above infinity.
    let bits = a
        .iter()
        .zip(b)
        .map(|(&a, &b)| term(a.into(), b.into()).abs().to_bits() as i64);
    f64::from_bits(bits.fold(0, i64::max) as u64)
}

/// `if condition { yes } else { no }`, with both sides computed so that there is no branch.
#[inline(always)]
pub(super) fn select(condition: bool, yes: f64, no: f64) -> f64 {
    std::hint::select_unpredictable(condition, yes, no)
}

/// Adding this to a small number leaves it, rounded to an integer, in the low bits.
const INTEGER_BIAS: f64 = (3u64 << 51) as f64;

/// The natural logarithm of a positive finite number, within a few units in the last place. Zero
/// gives a finite number, so that `0 * ln(0)` is 0.
#[inline(always)]
pub(super) fn ln(x: f64) -> f64 {
    let subnormal = x < f64::MIN_POSITIVE;
    let bits = select(subnormal, x * (1u64 << 54) as f64, x).to_bits();
    // x = 2^exponent * m with m in [√½, √2), and ln m = 2 atanh s with s = (m - 1) / (m + 1).
    let shifted = bits.wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let biased = f64::from_bits(INTEGER_BIAS.to_bits() | (shifted >> 52));
    let exponent = biased - select(subnormal, INTEGER_BIAS + 1077.0, INTEGER_BIAS + 1023.0);
    let m = f64::from_bits((shifted & ((1 << 52) - 1)) + FRAC_1_SQRT_2.to_bits());
    let s = (m - 1.0) / (m + 1.0);
    const ATANH: [f64; 10] = {
        let (mut coefficients, mut n) = ([0.0; 10], 0);
        while n < 10 {
            coefficients[n] = 2.0 / (2 * n + 1) as f64;
            n += 1;
        }
        coefficients
    };
    exponent * LN_2 + s * polynomial(s * s, &ATANH)
}

/// e to the power `x`, for `x` at most 0. The relative error is about `|x|` units in the last place.
#[inline(always)]
pub(super) fn exp(x: f64) -> f64 {
    // e^x = 2^k * e^r with |r| at most ln 2 / 2.
    let biased = x * LOG2_E + (INTEGER_BIAS + 1023.0);
    let r = x - (biased - (INTEGER_BIAS + 1023.0)) * LN_2;
    const TAYLOR: [f64; 14] = {
        let (mut coefficients, mut n) = ([1.0; 14], 1);
        while n < 14 {
            coefficients[n] = coefficients[n - 1] / n as f64;
            n += 1;
        }
        coefficients
    };
    select(
        x < -700.0,
        0.0,
        polynomial(r, &TAYLOR) * f64::from_bits(biased.to_bits() << 52),
    )
}

/// Horner's rule on the even and the odd coefficients apart, which halves the chain of latencies.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: &[f64; N]) -> f64 {
    let (mut even, mut odd) = (coefficients[N - 2], coefficients[N - 1]);
    for n in (0..N / 2 - 1).rev() {
        even = even * (x * x) + coefficients[2 * n];
        odd = odd * (x * x) + coefficients[2 * n + 1];
    }
    even + odd * x
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ln_and_exp_agree_with_the_standard_library() {
        for step in 0..20_000 {
            let x = -f64::from(step) * 0.0347;
            assert!(
                (exp(x) / x.exp() - 1.0).abs() <= 4e-16 * (1.0 - x),
                "exp {x}"
            );
            for y in [x.exp(), (-x).exp(), x.exp() * 1e-20, 1.0 + x * 1e-9] {
                assert!((ln(y) - y.ln()).abs() <= 7e-16 * y.ln().abs(), "ln {y}");
            }
        }
    }
}
