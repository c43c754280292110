//! Each metric's formula, in double precision, for two slices of one length.
//!
//! Checking costs no pass of its own. A formula returns NaN or infinity if a vector is invalid,
//! and NaN if its arithmetic left the range of `f64`; `pair.rs` then looks closer.

use super::simd::{Float, exp, largest, ln, select, sum, sums};

/// Whether a sum lost nothing to underflow, and can be multiplied by another such sum.
#[inline(always)]
fn in_range(sum: f64) -> bool {
    (1e-150..1e150).contains(&sum)
}

/// 0, or NaN if either value is not finite: for formulas that would otherwise hide such a value.
#[inline(always)]
fn taint(a: f64, b: f64) -> f64 {
    a * 0.0 + b * 0.0
}

#[inline(always)]
fn indicator(condition: bool) -> f64 {
    select(condition, 1.0, 0.0)
}

#[inline(always)]
pub(super) fn squared_l2<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    sum(a, b, |a, b| (a - b) * (a - b))
}

#[inline(always)]
pub(super) fn l2<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    let squared = squared_l2(a, b);
    if in_range(squared) {
        return squared.sqrt();
    }
    scaled_norm(a, b, |x| x * x, f64::sqrt)
}

#[inline(always)]
pub(super) fn l1<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    sum(a, b, |a, b| (a - b).abs())
}

#[inline(always)]
pub(super) fn chebyshev<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    largest(a, b, |a, b| a - b)
}

#[inline(always)]
pub(super) fn minkowski<A: Float, B: Float>(a: &[A], b: &[B], p: f64) -> f64 {
    if p == 3.0 || p == 4.0 {
        let total = sum(a, b, |a, b| {
            let x = (a - b).abs();
            x * x * x * select(p == 4.0, x, 1.0)
        });
        if in_range(total) {
            return if p == 4.0 {
                total.sqrt().sqrt()
            } else {
                total.cbrt()
            };
        }
    }
    scaled_norm(
        a,
        b,
        #[inline(always)]
        |x| select(x > 0.0, exp(p * ln(x)), 0.0),
        |total| total.powf(1.0 / p),
    )
}

/// A norm of `a - b`, taken with its largest value scaled to 1 so that no power leaves the range.
#[inline(always)]
fn scaled_norm<A: Float, B: Float>(
    a: &[A],
    b: &[B],
    power: impl Fn(f64) -> f64,
    root: impl Fn(f64) -> f64,
) -> f64 {
    let scale = chebyshev(a, b);
    if scale == 0.0 || !scale.is_finite() {
        return scale;
    }
    scale
        * root(sum(
            a,
            b,
            #[inline(always)]
            |a, b| power((a - b).abs() / scale),
        ))
}

#[inline(always)]
pub(super) fn canberra<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    sum(
        a,
        b,
        #[inline(always)]
        |a, b| {
            let scale = select(a.abs() + b.abs() > f64::MAX, 0.5, 1.0);
            let (a, b) = (a * scale, b * scale);
            let size = a.abs() + b.abs();
            (a - b).abs() / select(size == 0.0, 1.0, size)
        },
    )
}

#[inline(always)]
pub(super) fn bray_curtis<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    match sums(a, b, |a, b| [(a - b).abs(), (a + b).abs()]) {
        [0.0, 0.0] => 0.0,
        [difference, size] => difference / size + taint(difference, size),
    }
}

#[inline(always)]
pub(super) fn dot<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    let product = sum(a, b, |a, b| a * b);
    taint(product, 1.0) - product
}

#[inline(always)]
pub(super) fn cosine<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    one_minus_cosine(sums(a, b, |a, b| [a * b, a * a, b * b]))
}

#[inline(always)]
pub(super) fn correlation<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    // Measured from its first value, a constant vector is exactly zero and an offset costs no digits.
    let (a_first, b_first) = (a[0].into(), b[0].into());
    let [a_mean, b_mean] =
        sums(a, b, |a, b| [a - a_first, b - b_first]).map(|sum| sum / a.len() as f64);
    one_minus_cosine(sums(
        a,
        b,
        #[inline(always)]
        |a, b| {
            let (a, b) = (a - a_first - a_mean, b - b_first - b_mean);
            [a * b, a * a, b * b]
        },
    ))
}

#[inline(always)]
fn one_minus_cosine([ab, aa, bb]: [f64; 3]) -> f64 {
    // √(aa·aa) is exactly aa, so equal vectors give exactly 0.
    select(
        in_range(aa) && in_range(bb),
        (1.0 - ab / (aa * bb).sqrt()).clamp(0.0, 2.0),
        f64::NAN,
    )
}

/// Sums a term over two vectors that are each scaled to sum 1. The sum is never below 0.
#[inline(always)]
fn divergence<A: Float, B: Float>(a: &[A], b: &[B], term: impl Fn(f64, f64) -> f64) -> f64 {
    let weight = |x: f64| select(x < 0.0, f64::NAN, x);
    let [a_sum, b_sum] = sums(a, b, |a, b| [weight(a), weight(b)]);
    if !(in_range(a_sum) && in_range(b_sum)) {
        return f64::NAN;
    }
    let (a_scale, b_scale) = (1.0 / a_sum, 1.0 / b_sum);
    sum(
        a,
        b,
        #[inline(always)]
        |a, b| term((a * a_scale).abs(), (b * b_scale).abs()),
    )
    .max(0.0)
}

#[inline(always)]
pub(super) fn hellinger<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    (0.5 * divergence(a, b, |p, q| (p.sqrt() - q.sqrt()) * (p.sqrt() - q.sqrt()))).sqrt()
}

#[inline(always)]
pub(super) fn jensen_shannon<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    let total = divergence(
        a,
        b,
        #[inline(always)]
        |p, q| {
            // u and v are p and q over their mean. With u + v exactly 2, rounding in the division
            // cancels to first order, so near distributions keep their digits.
            let mass = p + q;
            let u = 2.0 * select(p > q, p, q) / select(mass > 0.0, mass, 1.0);
            let v = 2.0 - u;
            mass * (u * ln(u) + v * ln(v))
        },
    );
    (0.25 * total).sqrt()
}

#[inline(always)]
pub(super) fn kl<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    // q / p cannot underflow, and overflows only when p is too small to matter.
    divergence(
        a,
        b,
        #[inline(always)]
        |p, q| select(p > 0.0, select(q > 0.0, -p * ln(q / p), f64::INFINITY), 0.0),
    )
}

#[inline(always)]
pub(super) fn hamming<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    sum(a, b, |a, b| indicator(a != b) + taint(a, b)) / a.len() as f64
}

/// The number of positions that are non-zero in both vectors, and in just one.
#[inline(always)]
fn overlap<A: Float, B: Float>(a: &[A], b: &[B]) -> [f64; 2] {
    let [both, sizes] = sums(
        a,
        b,
        #[inline(always)]
        |a, b| {
            let (in_a, in_b) = (indicator(a != 0.0), indicator(b != 0.0));
            [in_a * in_b + taint(a, b), in_a + in_b]
        },
    );
    [both, sizes - 2.0 * both]
}

#[inline(always)]
pub(super) fn jaccard<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    let [both, one] = overlap(a, b);
    one / (both + one).max(1.0)
}

#[inline(always)]
pub(super) fn dice<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    let [both, one] = overlap(a, b);
    one / (2.0 * both + one).max(1.0)
}

#[inline(always)]
pub(super) fn russell_rao<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    let [both, _] = overlap(a, b);
    (a.len() as f64 - both) / a.len() as f64
}

#[inline(always)]
pub(super) fn haversine<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    let half_sine = |k: usize| (0.5 * a[k].into() - 0.5 * b[k].into()).sin();
    let cosines = a[0].into().cos() * b[0].into().cos();
    2.0 * (half_sine(0).powi(2) + cosines * half_sine(1).powi(2))
        .clamp(0.0, 1.0)
        .sqrt()
        .asin()
}

/// Reads each value as a byte. Rows that are bytes already go to [`differing_bits`].
#[inline(always)]
pub(super) fn bit_hamming<A: Float, B: Float>(a: &[A], b: &[B]) -> f64 {
    sum(a, b, |a, b| {
        f64::from((a as i64 as u8 ^ b as i64 as u8).count_ones()) + taint(a, b)
    })
}

#[inline(always)]
pub(super) fn differing_bits(a: &[u8], b: &[u8]) -> f64 {
    let ((a_words, a_rest), (b_words, b_rest)) = (a.as_chunks(), b.as_chunks());
    let mut bits = 0;
    for (&a, &b) in a_words.iter().zip(b_words) {
        bits += u64::from((u64::from_ne_bytes(a) ^ u64::from_ne_bytes(b)).count_ones());
    }
    for (a, b) in a_rest.iter().zip(b_rest) {
        bits += u64::from((a ^ b).count_ones());
    }
    bits as f64
}
