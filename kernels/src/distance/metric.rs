//! The table of metrics. Each row names a formula in `formulas.rs` and a struct in `metrics.cuh`.

use std::fmt;

use super::Embedding;
use super::formulas;
use super::simd::Float;
use crate::{Error, Result};

/// The order p of a Minkowski distance: above 0, and possibly infinite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Order(u64);

impl Order {
    /// Checks that `p` is above 0.
    pub fn new(p: f64) -> Result<Self> {
        if p > 0.0 {
            Ok(Self(p.to_bits()))
        } else {
            Err(Error::Invalid(format!(
                "minkowski needs p > 0, or infinity, but p is {p}"
            )))
        }
    }

    /// The order as a number.
    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

/// The vectors, among those that are finite and not empty, for which a metric is defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Domain {
    Any,
    NonZero,
    NonConstant,
    /// No negative value, and at least one above zero.
    Weights,
}

/// How to bring vectors into range when a formula overflows or underflows on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rescale {
    /// The formula copes by itself.
    Never,
    /// The distance is unchanged when both vectors are multiplied by one factor.
    Together,
    /// The distance is unchanged when either vector is multiplied by a factor.
    Apart,
    /// The distance is proportional to the scale of each vector.
    Bilinear,
}

/// What a tile of the distance matrix keeps in each word of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    /// One value, in single precision where that is exact enough.
    Value,
    /// One value, in double precision.
    Double,
    /// This many values, packed into 32 bits.
    Packed(usize),
}

/// Which of the axioms of a metric hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Axioms {
    None,
    Symmetry,
    /// Symmetry and the triangle inequality.
    Triangle,
    /// The same, for the distance's square root.
    TriangleOfRoots,
}

pub(super) struct Definition {
    pub axioms: Axioms,
    pub domain: Domain,
    pub rescale: Rescale,
    pub embedding: Option<Embedding>,
    pub word: Word,
    /// The only length that vectors may have.
    pub dim: Option<usize>,
    /// About how long one CPU thread takes for each value, for placing work.
    pub nanos: f64,
}

const PLAIN: Definition = Definition {
    axioms: Axioms::None,
    domain: Domain::Any,
    rescale: Rescale::Never,
    embedding: None,
    word: Word::Value,
    dim: None,
    nanos: 0.3,
};
const SYMMETRIC: Definition = Definition {
    axioms: Axioms::Symmetry,
    ..PLAIN
};
const METRIC: Definition = Definition {
    axioms: Axioms::Triangle,
    ..PLAIN
};
const SQUARED: Definition = Definition {
    axioms: Axioms::TriangleOfRoots,
    ..PLAIN
};
const SET: Definition = Definition {
    word: Word::Packed(32),
    ..SYMMETRIC
};
const DISTRIBUTION: Definition = Definition {
    domain: Domain::Weights,
    rescale: Rescale::Apart,
    nanos: 3.5,
    ..METRIC
};

macro_rules! metrics {
    ($(
        #[doc = $summary:literal]
        $variant:ident $(($parameter:ident: $type:ty = $example:expr))? = $name:ident, $definition:expr;
    )*) => {
        /// A way to measure the distance between two vectors. Smaller is nearer.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub enum Metric {
            $(#[doc = $summary] $variant $(($type))?,)*
        }

        impl Metric {
            /// Every metric; Minkowski's has the order 3.
            pub const ALL: &[Metric] = &[$(Metric::$variant $(($example))?),*];

            /// The metric's name in SQL.
            pub fn name(self) -> &'static str {
                match self { $(Metric::$variant { .. } => stringify!($name),)* }
            }

            /// What the metric measures, in a sentence.
            pub fn summary(self) -> &'static str {
                match self { $(Metric::$variant { .. } => $summary.trim_start(),)* }
            }

            /// The metric's struct in `distance/metrics.cuh`.
            pub fn cuda_type(self) -> &'static str {
                match self { $(Metric::$variant { .. } => stringify!($variant),)* }
            }

            pub(super) fn definition(self) -> &'static Definition {
                match self { $(Metric::$variant { .. } => const { &$definition },)* }
            }

            #[inline(always)]
            pub(super) fn formula<A: Float, B: Float>(self, a: &[A], b: &[B]) -> f64 {
                match self {
                    $(Metric::$variant $(($parameter))? => formulas::$name(a, b $(, $parameter.get())?),)*
                }
            }
        }
    };
}

metrics! {
    /// The Euclidean distance, √Σ(a − b)².
    L2 = l2, Definition { embedding: Some(Embedding::Euclidean), ..METRIC };
    /// The square of the Euclidean distance, Σ(a − b)².
    SquaredL2 = squared_l2, Definition { embedding: Some(Embedding::SquaredEuclidean), ..SQUARED };
    /// The Manhattan distance, Σ|a − b|.
    L1 = l1, METRIC;
    /// The largest difference, max |a − b|.
    Chebyshev = chebyshev, METRIC;
    /// The p-th root of Σ|a − b|ᵖ, for any p above 0 or infinity.
    Minkowski(p: Order = Order(3f64.to_bits())) = minkowski, Definition { nanos: 3.5, ..SYMMETRIC };
    /// Σ|a − b| / (|a| + |b|), where 0 / 0 counts as 0.
    Canberra = canberra, Definition { nanos: 0.9, ..METRIC };
    /// ‖√a − √b‖ / √2, after each vector is scaled to sum 1.
    Hellinger = hellinger, Definition { embedding: Some(Embedding::Root), ..DISTRIBUTION };
    /// One minus the cosine of the angle between the vectors.
    Cosine = cosine, Definition {
        domain: Domain::NonZero, rescale: Rescale::Apart, embedding: Some(Embedding::Unit), ..SQUARED
    };
    /// One minus Pearson's correlation.
    Correlation = correlation, Definition {
        domain: Domain::NonConstant, rescale: Rescale::Apart, embedding: Some(Embedding::Standard), ..SQUARED
    };
    /// The square root of the Jensen-Shannon divergence in nats, after each vector is scaled to sum 1.
    JensenShannon = jensen_shannon, DISTRIBUTION;
    /// The Kullback-Leibler divergence Σa·ln(a / b), after each vector is scaled to sum 1.
    Kl = kl, Definition { axioms: Axioms::None, ..DISTRIBUTION };
    /// Σ|a − b| / Σ|a + b|, and 0 for two zero vectors.
    BrayCurtis = bray_curtis, Definition { rescale: Rescale::Together, ..SYMMETRIC };
    /// The fraction of positions at which the vectors differ.
    Hamming = hamming, METRIC;
    /// 1 − |A ∩ B| / |A ∪ B| for the sets of non-zero positions, and 0 for two zero vectors.
    Jaccard = jaccard, SET;
    /// 1 − 2|A ∩ B| / (|A| + |B|) for the sets of non-zero positions, and 0 for two zero vectors.
    Dice = dice, SET;
    /// The fraction of positions that are not non-zero in both vectors.
    RussellRao = russell_rao, SET;
    /// The angle between two points on a sphere, each a latitude and a longitude in radians.
    Haversine = haversine, Definition { word: Word::Double, dim: Some(2), nanos: 20.0, ..METRIC };
    /// The number of bits that differ between two strings of bytes.
    BitHamming = bit_hamming, Definition { word: Word::Packed(4), nanos: 0.05, ..METRIC };
    /// Minus the inner product, −Σa·b.
    Dot = dot, Definition { rescale: Rescale::Bilinear, ..SYMMETRIC };
}

impl Metric {
    /// The metric called `name`. `minkowski` needs `p`, and no other metric takes it.
    pub fn parse(name: &str, p: Option<f64>) -> Result<Self> {
        let found = Self::ALL
            .iter()
            .find(|metric| metric.name().eq_ignore_ascii_case(name));
        match (found, p) {
            (Some(Metric::Minkowski(_)), Some(p)) => Ok(Metric::Minkowski(Order::new(p)?)),
            (Some(Metric::Minkowski(_)), None) => Err(Error::Invalid(
                "the metric minkowski needs its order, such as p => 3".into(),
            )),
            (Some(metric), Some(_)) => Err(Error::Invalid(format!(
                "p is the order of minkowski; the metric {metric} takes none"
            ))),
            (Some(&metric), None) => Ok(metric),
            (None, _) => {
                let names: Vec<_> = Self::ALL.iter().map(|metric| metric.name()).collect();
                let names = names.join(", ");
                Err(Error::Invalid(format!(
                    "unknown metric '{name}'; the metrics are {names}"
                )))
            }
        }
    }

    /// The order, if this is Minkowski's metric.
    pub fn p(self) -> Option<f64> {
        match self {
            Metric::Minkowski(order) => Some(order.get()),
            _ => None,
        }
    }

    /// The same metric under its cheapest name: Minkowski's of order 1, 2 or infinity has another.
    pub fn simplest(self) -> Self {
        match self.p() {
            Some(1.0) => Metric::L1,
            Some(2.0) => Metric::L2,
            Some(f64::INFINITY) => Metric::Chebyshev,
            _ => self,
        }
    }

    /// The map under which this metric is a function of Euclidean distance, if there is one.
    pub fn embedding(self) -> Option<Embedding> {
        self.simplest().definition().embedding
    }

    /// Whether a matrix product can score it.
    pub fn is_product(self) -> bool {
        self == Metric::Dot || self.embedding().is_some()
    }

    /// Whether the order of the two vectors does not matter.
    pub fn is_symmetric(self) -> bool {
        self.definition().axioms != Axioms::None
    }

    /// A rising function of the distance that obeys the triangle inequality, if one is known.
    pub(crate) fn as_length(self) -> Option<fn(f64) -> f64> {
        match self.simplest().definition().axioms {
            Axioms::Triangle => Some(|distance| distance),
            Axioms::TriangleOfRoots => Some(f64::sqrt),
            Axioms::None | Axioms::Symmetry => None,
        }
    }

    /// About how long one CPU thread takes for a pair of this length.
    pub fn cpu_nanos(self, dim: usize) -> f64 {
        let is_cheap = matches!(self.p(), Some(3.0 | 4.0));
        let each = if is_cheap {
            PLAIN.nanos
        } else {
            self.simplest().definition().nanos
        };
        8.0 + each * dim as f64
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.p().map_or(Ok(()), |p| write!(f, "(p={p})"))
    }
}
