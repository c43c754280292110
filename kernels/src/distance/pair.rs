//! Which vectors are valid, and the distance of one pair on the CPU. Every other path is judged
//! against these.

use std::cell::RefCell;

use super::Metric;
use super::formulas::differing_bits;
use super::metric::{Domain, Rescale};
use super::simd::{Float, largest};
use crate::vectors::Values;
use crate::{Error, Result};

impl Metric {
    /// The distance from `a` to `b` in double precision, or `None` if either is invalid.
    ///
    /// # Errors
    /// If both are valid and their lengths differ, or the metric does not take that length.
    #[inline]
    pub fn distance(self, a: Values<'_>, b: Values<'_>) -> Result<Option<f64>> {
        let metric = self.simplest();
        let mut distance = f64::NAN;
        if a.len() == b.len() && !a.is_empty() && metric.takes_dim(a.len()) {
            distance = metric.evaluate(a, b);
        }
        if distance.is_finite() {
            Ok(Some(distance))
        } else {
            metric.settle(a, b, distance)
        }
    }

    /// Whether `row` is not empty, is finite, and lies where the metric is defined.
    pub fn is_valid(self, row: Values<'_>) -> bool {
        let (min, max) = match widened(row, 0, extremes_of) {
            (min, max) if min.is_finite() && max.is_finite() => (min, max),
            _ => return false,
        };
        match self.definition().domain {
            Domain::Any => true,
            Domain::NonZero => min != 0.0 || max != 0.0,
            Domain::NonConstant => min != max,
            Domain::Weights => min >= 0.0 && max > 0.0,
        }
    }

    /// Checks that valid vectors of the lengths `a` and `b` can be compared.
    pub fn check_lengths(self, a: usize, b: usize) -> Result<()> {
        match self.definition().dim {
            _ if a != b => {
                let unit = if self == Metric::BitHamming {
                    "bytes"
                } else {
                    "values"
                };
                Err(Error::Invalid(format!(
                    "vectors must have the same length, but one has {a} {unit} and another has {b}"
                )))
            }
            Some(dim) if a != dim => Err(Error::Invalid(format!(
                "{self} takes vectors of {dim} values, but these have {a}"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn takes_dim(self, dim: usize) -> bool {
        self.definition().dim.is_none_or(|only| only == dim)
    }

    /// The formula's value for two rows of one length, which the metric takes.
    #[inline]
    pub(super) fn evaluate(self, a: Values<'_>, b: Values<'_>) -> f64 {
        let mut distance = [0.0];
        self.evaluate_rows(&a, &b, a.len(), &mut distance);
        distance[0]
    }

    /// Fills `out` from rows of `dim` values that lie end to end. A side of one row is repeated.
    pub(super) fn evaluate_rows(self, a: &Values<'_>, b: &Values<'_>, dim: usize, out: &mut [f64]) {
        match (a, b) {
            (Values::F32(a), Values::F32(b)) => vectorised(self, a, b, dim, out),
            (Values::F32(a), Values::F64(b)) => vectorised(self, a, b, dim, out),
            (Values::F64(a), Values::F32(b)) => vectorised(self, a, b, dim, out),
            (Values::F64(a), Values::F64(b)) => vectorised(self, a, b, dim, out),
            (Values::U8(a), Values::U8(b)) if self == Metric::BitHamming => {
                count_bits(a, b, dim, out)
            }
            _ => widened(*a, 0, |a| {
                widened(*b, 1, |b| self.evaluate_rows(&a, &b, dim, out))
            }),
        }
    }

    /// Decides a pair for which the formula gave `unsure`, a NaN or an infinity.
    #[cold]
    pub(super) fn settle(self, a: Values<'_>, b: Values<'_>, unsure: f64) -> Result<Option<f64>> {
        if !(self.is_valid(a) && self.is_valid(b)) {
            return Ok(None);
        }
        self.check_lengths(a.len(), b.len())?;
        let rescale = self.definition().rescale;
        if unsure.is_infinite() || rescale == Rescale::Never {
            return Ok(Some(unsure));
        }
        let (mut a, mut b) = (a.to_f64(), b.to_f64());
        let (mut a_scale, mut b_scale) = (magnitude(&a), magnitude(&b));
        if rescale == Rescale::Together {
            a_scale = a_scale.max(b_scale);
            b_scale = a_scale;
        }
        a.iter_mut().for_each(|value| *value /= a_scale);
        b.iter_mut().for_each(|value| *value /= b_scale);
        let distance = self.evaluate(Values::F64(&a), Values::F64(&b));
        Ok(Some(if rescale == Rescale::Bilinear {
            distance * a_scale * b_scale
        } else {
            distance
        }))
    }
}

/// The power of two at or just below the largest value. Dividing by it rounds nothing.
pub(super) fn magnitude(values: &[f64]) -> f64 {
    let exponent = largest(values, values, |value, _| value).to_bits() & f64::INFINITY.to_bits();
    f64::from_bits(exponent).max(f64::MIN_POSITIVE)
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn vectorised<A: Float, B: Float>(metric: Metric, a: &[A], b: &[B], dim: usize, out: &mut [f64]) {
    for (index, distance) in out.iter_mut().enumerate() {
        *distance = metric.formula(row_of(a, dim, index), row_of(b, dim, index));
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vpopcntdq", "x86_64+avx2+popcnt"))]
fn count_bits(a: &[u8], b: &[u8], dim: usize, out: &mut [f64]) {
    for (index, distance) in out.iter_mut().enumerate() {
        *distance = differing_bits(row_of(a, dim, index), row_of(b, dim, index));
    }
}

#[inline(always)]
fn row_of<T>(values: &[T], dim: usize, index: usize) -> &[T] {
    &values[if values.len() == dim { 0 } else { index * dim }..][..dim]
}

/// Calls `read` with the row as `F32` or `F64`. Other types go through this thread's buffer number
/// `slot`, which stays in the cache, so the formulas are compiled for two types and not eleven.
fn widened<R>(row: Values<'_>, slot: usize, read: impl FnOnce(Values<'_>) -> R) -> R {
    thread_local! {
        static BUFFERS: [RefCell<Vec<f64>>; 2] = const { [const { RefCell::new(Vec::new()) }; 2] };
    }
    if let Values::F32(_) | Values::F64(_) = row {
        return read(row);
    }
    BUFFERS.with(|buffers| {
        let mut buffer = buffers[slot].borrow_mut();
        buffer.resize(row.len(), 0.0);
        row.write_f64(&mut buffer);
        read(Values::F64(&buffer))
    })
}

/// The least and the greatest value of a widened row. One is NaN if the row holds NaN or is empty.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn extremes_of(row: Values<'_>) -> (f64, f64) {
    // Floats are compared as integers, in IEEE's total order, since only that vectorises.
    macro_rules! extremes {
        ($values:expr, $float:ty, $int:ty) => {{
            let flip = |bits: $int| bits ^ ((bits >> (<$int>::BITS - 1)) & <$int>::MAX);
            let keys = $values
                .iter()
                .map(|value| flip(value.to_bits().cast_signed()));
            let (min, max) = keys.fold((<$int>::MAX, <$int>::MIN), |(min, max), key| {
                (min.min(key), max.max(key))
            });
            let value = |key| f64::from(<$float>::from_bits(flip(key).cast_unsigned()));
            (value(min), value(max))
        }};
    }
    match row {
        Values::F32(values) => extremes!(values, f32, i32),
        Values::F64(values) => extremes!(values, f64, i64),
        _ => unreachable!("the row was widened"),
    }
}
