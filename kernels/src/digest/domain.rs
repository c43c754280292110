//! Values as unsigned keys that sort in the same order, and arithmetic between keys.

use ethnum::U256;

use crate::primitives::prefetch_next_page;

/// A key of any width.
pub(super) type Key = U256;

const SIGN: u64 = 1 << 63;
const LINE_WORDS: usize = 8;

/// What the words of a value mean. Integers are two's complement, least significant word first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Domain {
    /// The bits of an `f64`. NaN sorts last, and -0 is +0.
    Float,
    Integer64,
    Integer128,
    Integer256,
}

impl Domain {
    pub const fn words(self) -> usize {
        match self {
            Self::Float | Self::Integer64 => 1,
            Self::Integer128 => 2,
            Self::Integer256 => 4,
        }
    }

    /// Writes a row for each value: its key, then its weight if there are weights.
    pub(super) fn encode(self, values: &[u64], weights: Option<&[u64]>, rows: &mut [u64]) {
        let words = self.words();
        match (words, weights) {
            (1, None) => encode_words(self, values, rows),
            (1, Some(weights)) => {
                let pairs = values.iter().zip(weights);
                for (row, (&value, &weight)) in rows.as_chunks_mut().0.iter_mut().zip(pairs) {
                    *row = [self.top_word(value), weight];
                }
            }
            _ => {
                let stride = words + usize::from(weights.is_some());
                let pairs = rows
                    .chunks_exact_mut(stride)
                    .zip(values.chunks_exact(words));
                for (index, (row, value)) in pairs.enumerate() {
                    row[..words].copy_from_slice(value);
                    row[words - 1] ^= SIGN;
                    if let Some(weights) = weights {
                        row[words] = weights[index];
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn top_word(self, word: u64) -> u64 {
        match self {
            Self::Float => float_key(f64::from_bits(word)),
            _ => word ^ SIGN,
        }
    }

    pub(super) fn key(self, value: &[u64]) -> Key {
        let mut row = [0; 4];
        self.encode(value, None, &mut row[..self.words()]);
        read_key(&row)
    }

    /// Appends the value of `key`.
    pub(super) fn decode(self, key: Key, values: &mut Vec<u64>) {
        match self {
            Self::Float => values.push(self.to_f64(key).to_bits()),
            _ => write_key(key ^ self.zero(), self.words(), values),
        }
    }

    pub(super) fn to_f64(self, key: Key) -> f64 {
        match self {
            Self::Float => key_float(key.as_u64()),
            _ if key >= self.zero() => (key - self.zero()).as_f64(),
            _ => -(self.zero() - key).as_f64(),
        }
    }

    /// The key of the integer 0.
    fn zero(self) -> Key {
        Key::ONE << (64 * self.words() as u32 - 1)
    }

    /// How far `x` is from `low` to `high`, in [0, 1]. No line reaches an infinity, so everything
    /// between one and a finite value counts as lying at the finite end.
    #[inline]
    pub(super) fn fraction(self, low: Key, high: Key, x: Key) -> f64 {
        match self {
            Self::Float => float_fraction(low.as_u64(), high.as_u64(), x.as_u64()),
            Self::Integer64 => (x - low).as_u64() as f64 / (high - low).as_u64() as f64,
            _ => wide_ratio(x - low, high - low),
        }
    }

    /// The value a fraction `t` of the way from `low` to `high`. Integers round to the nearest.
    pub(super) fn interpolate(self, low: Key, high: Key, t: f64) -> Key {
        if t == 0.0 || low == high {
            return low;
        }
        if self == Self::Float {
            return float_key(lerp(self.to_f64(low), self.to_f64(high), t)).into();
        }
        // t in 64-bit fixed point, times the span in two parts so that nothing overflows.
        let (span, t) = (high - low, Key::from((t * 2f64.powi(64)) as u64));
        low + (span >> 64u32) * t + ((Key::from(span.as_u64()) * t + Key::from(SIGN)) >> 64u32)
    }
}

/// Kept out of line, or its slow conversions would be made ahead of the test for them.
#[inline(never)]
fn wide_ratio(part: Key, whole: Key) -> f64 {
    part.as_f64() / whole.as_f64()
}

/// Interpolates without overflow. With an infinity or NaN at an end, it gives the ends' sum.
pub(super) fn lerp(low: f64, high: f64, t: f64) -> f64 {
    if !(low.is_finite() && high.is_finite()) {
        low + high
    } else if (high - low).is_finite() {
        (low + (high - low) * t).min(high)
    } else {
        low * (1.0 - t) + high * t
    }
}

#[inline(always)]
pub(super) fn read_key(words: &[u64]) -> Key {
    let pair = |at: usize| u128::from(words[at + 1]) << 64 | u128::from(words[at]);
    match words.len() {
        1 => words[0].into(),
        2 => pair(0).into(),
        _ => Key::from_words(pair(2), pair(0)),
    }
}

#[inline]
pub(super) fn write_key(key: Key, words: usize, to: &mut Vec<u64>) {
    to.push(key.as_u64());
    for word in 1..words as u32 {
        to.push((key >> (64 * word)).as_u64());
    }
}

#[inline(always)]
pub(super) fn float_key(value: f64) -> u64 {
    let bits = if value.is_nan() {
        f64::NAN.abs()
    } else {
        value + 0.0
    }
    .to_bits();
    bits ^ ((bits as i64 >> 63) as u64 | SIGN)
}

#[inline(always)]
fn key_float(key: u64) -> f64 {
    f64::from_bits(key ^ ((!key as i64 >> 63) as u64 | SIGN)) + 0.0
}

#[inline(always)]
pub(super) fn float_fraction(low: u64, high: u64, x: u64) -> f64 {
    let (a, b, value) = (key_float(low), key_float(high), key_float(x));
    if (b - a).is_finite() {
        (value - a) / (b - a)
    } else if !a.is_finite() {
        f64::from(x == high)
    } else if !b.is_finite() {
        f64::from(x != low)
    } else {
        (value * 0.5 - a * 0.5) / (b * 0.5 - a * 0.5)
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn encode_words(domain: Domain, values: &[u64], keys: &mut [u64]) {
    let (to, from) = (
        keys.as_chunks_mut::<LINE_WORDS>(),
        values.as_chunks::<LINE_WORDS>(),
    );
    for (keys, values) in to.0.iter_mut().zip(from.0) {
        prefetch_next_page(values);
        for index in 0..LINE_WORDS {
            keys[index] = domain.top_word(values[index]);
        }
    }
    for (key, &value) in to.1.iter_mut().zip(from.1) {
        *key = domain.top_word(value);
    }
}
