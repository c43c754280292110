//! Vectors on plain slices, read in place whatever their element type.
//!
//! There are no null bitmaps here: a row that is NULL, or holds NULL, is given as an empty row,
//! which no metric accepts.

use std::ops::Range;

use half::f16;

macro_rules! elements {
    ($($variant:ident($rust:ty) = $cuda:literal,)*) => {
        /// The type of a vector's values.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Element {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant,)*
        }

        /// A slice of any [`Element`] type: one vector, or several end to end.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Values<'a> {
            $(#[doc = concat!("`", stringify!($rust), "` values")] $variant(&'a [$rust]),)*
        }

        impl Element {
            /// Every element type.
            pub const ALL: &[Element] = &[$(Element::$variant),*];

            /// The bytes in one value.
            pub fn size(self) -> usize {
                match self { $(Element::$variant => size_of::<$rust>(),)* }
            }

            /// The type's name in kernel source. `Half` is defined in `distance/pair.cuh`.
            pub fn cuda_type(self) -> &'static str {
                match self { $(Element::$variant => $cuda,)* }
            }
        }

        impl<'a> Values<'a> {
            /// Reads `bytes` as values of the type `element`.
            ///
            /// # Panics
            /// If `bytes` is not aligned for the type, or ends inside a value.
            pub fn from_bytes(element: Element, bytes: &'a [u8]) -> Self {
                match element {
                    $(Element::$variant if bytes.is_empty() => Values::$variant(&[]),)*
                    $(Element::$variant => Values::$variant(bytemuck::cast_slice(bytes)),)*
                }
            }

            /// The type of the values.
            #[inline]
            pub fn element(&self) -> Element {
                match self { $(Values::$variant(_) => Element::$variant,)* }
            }

            /// The number of values.
            #[inline]
            pub fn len(&self) -> usize {
                match self { $(Values::$variant(values) => values.len(),)* }
            }

            /// The values as they lie in memory.
            #[inline]
            pub fn bytes(&self) -> &'a [u8] {
                match self { $(Values::$variant(values) => bytemuck::cast_slice(values),)* }
            }

            /// The values in `range`.
            #[inline]
            pub fn slice(&self, range: Range<usize>) -> Self {
                match self { $(Values::$variant(values) => Values::$variant(&values[range]),)* }
            }
        }

        $(impl<'a> From<&'a [$rust]> for Values<'a> {
            fn from(values: &'a [$rust]) -> Self {
                Values::$variant(values)
            }
        })*
    };
}

elements! {
    F16(f16) = "Half",
    F32(f32) = "float",
    F64(f64) = "double",
    I8(i8) = "signed char",
    I16(i16) = "short",
    I32(i32) = "int",
    I64(i64) = "long long",
    U8(u8) = "unsigned char",
    U16(u16) = "unsigned short",
    U32(u32) = "unsigned int",
    U64(u64) = "unsigned long long",
}

impl Element {
    /// Whether `f32` holds every value of this type exactly.
    pub fn fits_f32(self) -> bool {
        self == Element::F32 || self.size() <= 2
    }
}

impl Values<'_> {
    /// Whether there are no values.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Converts the values to double precision. `out` must have the same length.
    pub fn write_f64(&self, out: &mut [f64]) {
        assert_eq!(self.len(), out.len());
        widen(*self, out);
    }

    /// The values in double precision.
    pub fn to_f64(&self) -> Vec<f64> {
        let mut out = vec![0.0; self.len()];
        self.write_f64(&mut out);
        out
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn widen(values: Values<'_>, out: &mut [f64]) {
    #[inline(always)]
    fn map<T: Copy>(values: &[T], out: &mut [f64], convert: impl Fn(T) -> f64) {
        for (out, &value) in out.iter_mut().zip(values) {
            *out = convert(value);
        }
    }
    match values {
        Values::F16(values) => map(values, out, widen_half),
        Values::F32(values) => map(values, out, f64::from),
        Values::F64(values) => out.copy_from_slice(values),
        Values::I8(values) => map(values, out, f64::from),
        Values::I16(values) => map(values, out, f64::from),
        Values::I32(values) => map(values, out, f64::from),
        Values::I64(values) => map(values, out, |value| value as f64),
        Values::U8(values) => map(values, out, f64::from),
        Values::U16(values) => map(values, out, f64::from),
        Values::U32(values) => map(values, out, f64::from),
        Values::U64(values) => map(values, out, |value| value as f64),
    }
}

/// `f16::to_f64` without branches, so that a loop over it vectorises (`half`'s own slice
/// conversion takes four values a call).
#[inline(always)]
fn widen_half(value: f16) -> f64 {
    let bits = u32::from(value.to_bits());
    let magnitude = bits & 0x7fff;
    let unsigned = match magnitude {
        ..0x400 => magnitude as i32 as f32 * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const(),
        0x400..0x7c00 => f32::from_bits((magnitude << 13) + ((127 - 15) << 23)),
        _ => f32::from_bits((magnitude << 13) | 0x7f80_0000),
    };
    f64::from(f32::from_bits(unsigned.to_bits() | ((bits & 0x8000) << 16)))
}

/// Where one row lies among the values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Span {
    /// The index of the row's first value.
    pub start: usize,
    /// The number of values in the row.
    pub len: usize,
}

/// Borrowed rows of one element type.
#[derive(Clone, Copy, Debug)]
pub struct Vectors<'a> {
    values: Values<'a>,
    layout: Layout<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Layout<'a> {
    Dense { rows: usize, dim: usize },
    Ragged(&'a [Span]),
}

impl<'a> Vectors<'a> {
    /// Rows of `dim` values each, end to end. A `dim` of 0 gives no rows.
    pub fn dense(values: impl Into<Values<'a>>, dim: usize) -> Self {
        let values = values.into();
        let rows = values.len().checked_div(dim).unwrap_or(0);
        Self {
            values: values.slice(0..rows * dim),
            layout: Layout::Dense { rows, dim },
        }
    }

    /// One row for each span. Spans may overlap, and come in any order.
    pub fn ragged(values: impl Into<Values<'a>>, spans: &'a [Span]) -> Self {
        Self {
            values: values.into(),
            layout: Layout::Ragged(spans),
        }
    }

    /// The type of the values.
    pub fn element(&self) -> Element {
        self.values.element()
    }

    /// The number of rows.
    #[inline]
    pub fn len(&self) -> usize {
        match self.layout {
            Layout::Dense { rows, .. } => rows,
            Layout::Ragged(spans) => spans.len(),
        }
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The values of one row.
    #[inline]
    pub fn row(&self, index: usize) -> Values<'a> {
        let Span { start, len } = match self.layout {
            Layout::Dense { dim, .. } => Span {
                start: index * dim,
                len: dim,
            },
            Layout::Ragged(spans) => spans[index],
        };
        self.values.slice(start..start + len)
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Values<'a>> + Clone + use<'a> {
        let vectors = *self;
        (0..self.len()).map(move |index| vectors.row(index))
    }

    /// The rows in `range`.
    pub fn slice(&self, range: Range<usize>) -> Self {
        match self.layout {
            Layout::Dense { dim, .. } => {
                Self::dense(self.values.slice(range.start * dim..range.end * dim), dim)
            }
            Layout::Ragged(spans) => Self::ragged(self.values, &spans[range]),
        }
    }

    /// All the values and the length of a row, if the rows lie end to end.
    pub fn as_dense(&self) -> Option<(Values<'a>, usize)> {
        match self.layout {
            Layout::Dense { dim, .. } => Some((self.values, dim)),
            Layout::Ragged(_) => None,
        }
    }
}

/// Owned rows of one length, end to end.
#[derive(Clone, Debug)]
pub struct Matrix {
    element: Element,
    dim: usize,
    bytes: usize,
    /// Whole words keep the bytes aligned for every element type.
    words: Vec<u64>,
}

impl Matrix {
    /// A matrix with no rows.
    pub fn new(element: Element, dim: usize) -> Self {
        Self::with_capacity(element, dim, 0)
    }

    /// A matrix with no rows, and room for `rows`.
    pub fn with_capacity(element: Element, dim: usize, rows: usize) -> Self {
        let words = Vec::with_capacity((rows * dim * element.size()).div_ceil(8));
        Self {
            element,
            dim,
            bytes: 0,
            words,
        }
    }

    /// Appends one row, or several that lie end to end.
    ///
    /// # Panics
    /// If the values have another type, or are not whole rows.
    pub fn push(&mut self, rows: Values<'_>) {
        assert!(rows.element() == self.element && rows.len().is_multiple_of(self.dim));
        let added = self.bytes..self.bytes + rows.bytes().len();
        self.bytes = added.end;
        self.words.resize(self.bytes.div_ceil(8), 0);
        bytemuck::cast_slice_mut(&mut self.words)[added].copy_from_slice(rows.bytes());
    }

    /// The length of a row.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// All the values.
    pub fn values(&self) -> Values<'_> {
        Values::from_bytes(
            self.element,
            &bytemuck::cast_slice(&self.words)[..self.bytes],
        )
    }

    /// The rows.
    pub fn vectors(&self) -> Vectors<'_> {
        Vectors::dense(self.values(), self.dim)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_as_the_library_does() {
        let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
        for (half, wide) in halves.iter().zip(Values::F16(&halves).to_f64()) {
            let same = half.to_f64().to_bits() == wide.to_bits();
            assert!(
                same || (half.is_nan() && wide.is_nan()),
                "{half} became {wide}"
            );
        }
    }

    #[test]
    fn a_matrix_returns_rows_that_straddle_its_words() {
        let mut matrix = Matrix::new(Element::I16, 3);
        matrix.push(Values::I16(&[1, 2, 3]));
        matrix.push(Values::I16(&[4, 5, 6, 7, 8, 9]));
        assert_eq!(matrix.vectors().len(), 3);
        assert_eq!(matrix.vectors().slice(1..3).row(1), Values::I16(&[7, 8, 9]));
    }
}
