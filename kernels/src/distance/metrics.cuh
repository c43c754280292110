// One struct for each metric, with two forms of it.
//
// `formula` is the double-precision distance of a pair, as in `formulas.rs`; see `pair.cuh`.
//
// The rest is the fast form for `tile.cuh`. Each vector is mapped once to words (`stats`, `embed`).
// For a pair, `step` adds each two words to the sums, after `left` and `right` have done whatever
// depends on one word alone, and `finish` gives the distance. It gives NaN where rounding or range
// may have cost more than 1e-4 of the answer. So does a NaN from `embed`, for a whole vector.
#pragma once
#include "pair.cuh"

#ifndef WHOLE_ORDER
#define WHOLE_ORDER 0  // Minkowski's p, if it is a small integer
#endif

// Each is one instruction, good to about 2e-7.
__device__ inline float fast_log2(float x) { asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); return x; }
__device__ inline float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); return x; }
__device__ inline float fast_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); return x; }
__device__ inline float fast_sqrt(float x) { asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); return x; }

// Sums between these bounds lost nothing to the range of a float.
constexpr float LEAST_SUM = 1e-30f, MOST_SUM = 1e37f;

template <class R> __device__ R unless_below(R sum, float least, R distance) {
  return sum >= least && sum <= MOST_SUM ? distance : NOT_A_NUMBER;
}
__device__ inline double zero_or_in_float_range(double x) { return x == 0 ? 0 : unless_below(fabs(x), LEAST_SUM, x); }
__device__ inline bool in_double_range(double sum) { return sum >= 1e-150 && sum < 1e150; }
// 0, or NaN if either value is not finite.
__device__ inline double taint(double a, double b) { return a * 0 + b * 0; }

// What `embed` needs to know of the whole vector.
struct Stats {
  double magnitude = 1, first = 0, mean = 0, scale = 1;
};

// What `step` and `finish` may need to know.
struct Shape {
  float dim, p;
};

struct Metric {
  static constexpr Rescale RESCALE = Rescale::Never;
  static constexpr int SUMS = 1;
  // Steps of one or two instructions need a long unrolled loop; longer ones would overflow the cache.
  static constexpr bool LIGHT = true;

  template <class V> __device__ static Stats stats(const V&) { return {}; }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats&) { return v[k]; }
  __device__ static u32 words(u32 dim) { return dim; }
  template <class R> __device__ static R left(R word) { return word; }
  template <class R> __device__ static R right(R word) { return word; }
  template <class R> __device__ static R finish(const R* sums, Shape) { return sums[0]; }
};

struct L1 : Metric {
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return a.sum([&](u32 k) { return fabs(a[k] - b[k]); });
  }
  template <class R> __device__ static void step(R* sums, R a, R b, Shape) { sums[0] += fabs(a - b); }
};

struct Chebyshev : Metric {
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return a.largest([&](u32 k) { return a[k] - b[k]; });
  }
  template <class R> __device__ static void step(R* sums, R a, R b, Shape) { sums[0] = fmax(sums[0], fabs(a - b)); }
};

struct Minkowski : Metric {
  static constexpr bool LIGHT = WHOLE_ORDER == 3;

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double p) {
    const double scale = Chebyshev::formula(a, b, p);
    if (scale == 0 || !isfinite(scale)) return scale;
    const bool whole = p <= 8 && p == int(p);
    const double sum = a.sum([&](u32 k) {
      const double x = fabs(a[k] - b[k]) / scale;
      if (!whole) return exp2(p * log2(x));
      double power = x;
      for (int i = 1; i < p; i++) power *= x;
      return power;
    });
    return scale * pow(sum, 1 / p);
  }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats&) {
    return WHOLE_ORDER ? v[k] : zero_or_in_float_range(v[k]);
  }
  template <class R> __device__ static void step(R* sums, R a, R b, Shape shape) {
    const R x = fabs(a - b);
    R power = x;
#pragma unroll
    for (int i = 2; i < WHOLE_ORDER; i++) power *= x;
    sums[0] += WHOLE_ORDER ? power * x : fast_exp2(shape.p * fast_log2(x));
  }
  template <class R> __device__ static R finish(const R* sums, Shape shape) {
    // The root multiplies the error of each power by 1 / p.
    if (shape.p < 0.02f) return NOT_A_NUMBER;
    return unless_below<R>(sums[0], LEAST_SUM, fast_exp2(fast_log2(sums[0]) * fast_reciprocal(shape.p)));
  }
};

// A metric that M::from_squared computes from the squared Euclidean distance of the embedded
// vectors. Rounding a vector of length 1 to floats moves it by 6e-8, so those must not be too near.
template <class M, bool UNIT_LENGTH> struct Euclidean : Metric {
  static constexpr Rescale RESCALE = UNIT_LENGTH ? Rescale::Apart : Rescale::Never;
  template <class R> static constexpr float LEAST_SQUARED = !UNIT_LENGTH ? LEAST_SUM : sizeof(R) == 4 ? 2e-5f : 1e-20f;

  template <class R> __device__ static void step(R* sums, R a, R b, Shape) { sums[0] += (a - b) * (a - b); }
  template <class R> __device__ static R finish(const R* sums, Shape) {
    return unless_below<R>(sums[0], LEAST_SQUARED<R>, M::from_squared(sums[0]));
  }
};

struct SquaredL2 : Euclidean<SquaredL2, false> {
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return a.sum([&](u32 k) { return (a[k] - b[k]) * (a[k] - b[k]); });
  }
  __device__ static float from_squared(float squared) { return squared; }
};

struct L2 : Euclidean<L2, false> {
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double p) {
    const double squared = SquaredL2::formula(a, b, p);
    if (in_double_range(squared)) return sqrt(squared);
    const double scale = Chebyshev::formula(a, b, p);
    if (scale == 0 || !isfinite(scale)) return scale;
    return scale * sqrt(a.sum([&](u32 k) { return (a[k] - b[k]) / scale * ((a[k] - b[k]) / scale); }));
  }
  __device__ static float from_squared(float squared) { return fast_sqrt(squared); }
};

// One minus the cosine of two vectors, from which their means are first taken if CENTRED.
template <bool CENTRED> struct Angle : Euclidean<Angle<CENTRED>, true> {
  // Measured from its first value, a constant vector is exactly zero and an offset costs no digits.
  template <class V> __device__ static Stats centre(const V& v) {
    Stats stats;
    if (CENTRED) stats.first = v[0], stats.mean = v.sum([&](u32 k) { return v[k] - v[0]; }) / v.dim;
    return stats;
  }
  __device__ static double centred(double x, const Stats& stats) { return CENTRED ? x - stats.first - stats.mean : x; }

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    const Stats a_stats = centre(a), b_stats = centre(b);
    double ab = 0, aa = 0, bb = 0;
    a.each([&](u32 k) {
      const double x = centred(a[k], a_stats), y = centred(b[k], b_stats);
      ab = fma(x, y, ab), aa = fma(x, x, aa), bb = fma(y, y, bb);
    });
    ab = a.total(ab), aa = a.total(aa), bb = a.total(bb);
    if (!in_double_range(aa) || !in_double_range(bb)) return NOT_A_NUMBER;
    return fmin(fmax(1 - ab / sqrt(aa * bb), 0.0), 2.0);
  }
  template <class V> __device__ static Stats stats(const V& raw) {
    const V v = raw.over(raw.magnitude());
    Stats stats = centre(v);
    stats.magnitude = v.scale;
    stats.scale = rsqrt(v.sum([&](u32 k) { return centred(v[k], stats) * centred(v[k], stats); }));
    return stats;
  }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats& stats) {
    return centred(v[k] * stats.magnitude, stats) * stats.scale;
  }
  __device__ static float from_squared(float squared) { return fminf(0.5f * squared, 2); }
};
using Cosine = Angle<false>;
using Correlation = Angle<true>;

// The metrics of vectors that are first scaled to sum 1.
struct Distribution {
  template <class V> __device__ static double weight(const V& v) {
    return v.sum([&](u32 k) { return v[k] < 0 ? NOT_A_NUMBER : v[k]; });
  }
  template <class A, class B, class F> __device__ static double divergence(const A& a, const B& b, F term) {
    const double a_sum = weight(a), b_sum = weight(b);
    if (!in_double_range(a_sum) || !in_double_range(b_sum)) return NOT_A_NUMBER;
    // A product fused into the term would round unlike its twin, and part equal vectors.
    return fmax(a.sum([&](u32 k) { return term(__dmul_rn(a[k], 1 / a_sum), __dmul_rn(b[k], 1 / b_sum)); }), 0.0);
  }
  template <class V> __device__ static Stats stats(const V& raw) {
    const V v = raw.over(raw.magnitude());
    return {v.scale, 0, 0, 1 / weight(v)};
  }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats& stats) {
    return v[k] * stats.magnitude * stats.scale;
  }
};

struct Hellinger : Euclidean<Hellinger, true> {
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    auto term = [](double p, double q) { return (sqrt(p) - sqrt(q)) * (sqrt(p) - sqrt(q)); };
    return sqrt(0.5 * Distribution::divergence(a, b, term));
  }
  template <class V> __device__ static Stats stats(const V& v) { return Distribution::stats(v); }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats& stats) {
    return sqrt(Distribution::embed(v, k, stats));
  }
  __device__ static float from_squared(float squared) { return fast_sqrt(0.5f * squared); }
};

struct JensenShannon : Metric, Distribution {
  static constexpr Rescale RESCALE = Rescale::Apart;
  static constexpr bool LIGHT = false;
  using Distribution::embed;
  using Distribution::stats;

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return sqrt(0.25 * divergence(a, b, [](double p, double q) {
      if (p == q) return 0.0;
      const double u = 2 * fmax(p, q) / (p + q), v = 2 - u;
      return (p + q) * (u * log(u) + (v > 0 ? v * log(v) : 0));
    }));
  }
  template <class R> __device__ static float left(R word) { return fmaxf(word, LEAST_SUM); }
  template <class R> __device__ static float right(R word) { return word; }
  // With t = (p - q) / (p + q), a term is (p - q)·t·G, where t²G = (1 + t)ln(1 + t) + (1 - t)ln(1 - t).
  // G lies between 1 and ln 4, so nothing cancels, as it would in a sum of entropies. The minimax
  // fit of G in w = 1 - t² and w·log w is good to 3.5e-5, which the root halves.
  template <class R> __device__ static void step(R* sums, float p, float q, Shape) {
    const float t = (p - q) * fast_reciprocal(p + q), w = 1.000001f - t * t;
    const float g = 1.38625341f + w * (0.12354566f + w * (-0.43147273f - w * 0.07836045f) +
                                       (0.33613001f + w * 0.22284961f) * fast_log2(w));
    sums[0] += (p - q) * t * g;
  }
  template <class R> __device__ static R finish(const R* sums, Shape) {
    return unless_below<R>(sums[0], 2e-5f, 0.5f * fast_sqrt(sums[0]));
  }
};

struct Kl : Metric, Distribution {
  static constexpr Rescale RESCALE = Rescale::Apart;
  using Distribution::stats;

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return divergence(a, b, [](double p, double q) {
      return p == 0 ? 0 : q == 0 ? INFINITE : -p * log(fmin(q / p, 1e308));
    });
  }
  // Values that average 1 have small logarithms, and so small absolute errors.
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats& stats) {
    return zero_or_in_float_range(Distribution::embed(v, k, stats)) * v.dim;
  }
  template <class R> struct Logged {
    R value, log;
  };
  // The logarithm of 0 is finite, to vanish against a weight of 0, but outweighs any other sum.
  template <class R> __device__ static R right(R word) { return word == 0 ? -3e38f : fast_log2(word); }
  template <class R> __device__ static Logged<R> left(R word) { return {word, right(word)}; }
  template <class R> __device__ static void step(R* sums, Logged<R> p, R log_q, Shape) {
    sums[0] += p.value * (p.log - log_q);
  }
  // Terms of both signs leave an absolute error of up to 2e-6.
  template <class R> __device__ static R finish(const R* sums, Shape shape) {
    const R kl = sums[0] * (0.69314718f * fast_reciprocal(shape.dim));
    return kl > 1e6f ? INFINITE : unless_below(kl, 0.02f, kl);
  }
};

struct Canberra : Metric {
  static constexpr bool LIGHT = false;

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return a.sum([&](u32 k) {
      const double scale = isinf(fabs(a[k]) + fabs(b[k])) ? 0.5 : 1, x = a[k] * scale, y = b[k] * scale;
      return x == 0 && y == 0 ? 0 : fabs(x - y) / (fabs(x) + fabs(y));
    });
  }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats&) {
    return zero_or_in_float_range(v[k]);
  }
  template <class R> struct Sized {
    R value, size;
  };
  // The least normal float makes 0 / 0 come out as 0, and is lost in any other denominator.
  template <class R> __device__ static Sized<R> left(R word) { return {word, fabs(word) + 1.2e-38f}; }
  template <class R> __device__ static void step(R* sums, Sized<R> a, R b, Shape) {
    sums[0] += fabs(a.value - b) * fast_reciprocal(a.size + fabs(b));
  }
};

struct BrayCurtis : Metric {
  static constexpr Rescale RESCALE = Rescale::Together;
  static constexpr int SUMS = 2;

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    double difference = 0, size = 0;
    a.each([&](u32 k) { difference += fabs(a[k] - b[k]), size += fabs(a[k] + b[k]); });
    difference = a.total(difference), size = a.total(size);
    return difference == 0 ? 0 : difference / size + taint(difference, size);
  }
  template <class R> __device__ static void step(R* sums, R a, R b, Shape) {
    sums[0] += fabs(a - b), sums[1] += fabs(a + b);
  }
  template <class R> __device__ static R finish(const R* sums, Shape) {
    return sums[0] == 0 ? 0 : unless_below(sums[0] + sums[1], 0, sums[0] / sums[1]);
  }
};

struct Hamming : Metric {
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return a.sum([&](u32 k) { return (a[k] != b[k]) + taint(a[k], b[k]); }) / a.dim;
  }
  template <class R> __device__ static void step(R* sums, R a, R b, Shape) { sums[0] += R(a != b); }
  template <class R> __device__ static R finish(const R* sums, Shape shape) { return sums[0] / shape.dim; }
};

// A metric whose words pack `M::bits` of each value, WIDTH bits apiece.
template <class M, int WIDTH> struct Packed : Metric {
  static constexpr bool LIGHT = false;
  static constexpr u32 VALUES = 32 / WIDTH;

  __device__ static u32 words(u32 dim) { return (dim + VALUES - 1) / VALUES; }
  template <class V> __device__ static u32 embed(const V& v, u32 k, const Stats&) {
    u32 word = 0;
    for (u32 i = 0; i < VALUES && k * VALUES + i < v.dim; i++) word |= M::bits(v[k * VALUES + i]) << i * WIDTH;
    return word;
  }
};

struct BitHamming : Packed<BitHamming, 8> {
  __device__ static u32 bits(double value) { return int(value) & 0xff; }
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    return a.sum([&](u32 k) { return __popc(bits(a[k]) ^ bits(b[k])) + taint(a[k], b[k]); });
  }
  __device__ static void step(u32* sums, u32 a, u32 b, Shape) { sums[0] += __popc(a ^ b); }
};

// A metric that M::from_counts computes from the positions that are non-zero in both, and in one.
template <class M> struct Sets : Packed<Sets<M>, 1> {
  static constexpr int SUMS = 2;

  __device__ static u32 bits(double value) { return value != 0; }
  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    double both = 0, one = 0;
    a.each([&](u32 k) { both += (bits(a[k]) & bits(b[k])) + taint(a[k], b[k]), one += bits(a[k]) ^ bits(b[k]); });
    both = a.total(both), one = a.total(one);
    return M::from_counts(both, one, double(a.dim)) + taint(both, 0);
  }
  __device__ static void step(u32* sums, u32 a, u32 b, Shape) { sums[0] += __popc(a & b), sums[1] += __popc(a ^ b); }
  __device__ static float finish(const u32* sums, Shape shape) {
    return M::from_counts(float(sums[0]), float(sums[1]), shape.dim);
  }
};

struct Jaccard : Sets<Jaccard> {
  template <class R> __device__ static R from_counts(R both, R one, R) { return one / fmax(both + one, R(1)); }
};

struct Dice : Sets<Dice> {
  template <class R> __device__ static R from_counts(R both, R one, R) { return one / fmax(2 * both + one, R(1)); }
};

struct RussellRao : Sets<RussellRao> {
  template <class R> __device__ static R from_counts(R both, R, R dim) { return (dim - both) / dim; }
};

// The words are the point's place on the unit sphere, and the sum is the square of the chord.
struct Haversine : Euclidean<Haversine, true> {
  static constexpr Rescale RESCALE = Rescale::Never;

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    const double north = sin(0.5 * a[0] - 0.5 * b[0]), east = sin(0.5 * a[1] - 0.5 * b[1]);
    const double half_chord = north * north + cos(a[0]) * cos(b[0]) * (east * east);
    return 2 * asin(sqrt(fmin(fmax(half_chord, 0.0), 1.0))) + taint(half_chord, 0);
  }
  __device__ static u32 words(u32) { return 3; }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats&) {
    return k == 2 ? sin(v[0]) : cos(v[0]) * (k == 1 ? sin(v[1]) : cos(v[1]));
  }
  __device__ static float from_squared(double squared) {
    return 2 * atan2f(fast_sqrt(squared), fast_sqrt(fmax(4 - squared, 0.0)));
  }
};

// The fast form's error is relative to the product of the two lengths, not to the answer.
struct Dot : Metric {
  static constexpr Rescale RESCALE = Rescale::Bilinear;

  template <class A, class B> __device__ static double formula(const A& a, const B& b, double) {
    const double product = a.sum([&](u32 k) { return a[k] * b[k]; });
    return taint(product, 1) - product;
  }
  // Two vectors of a size in this range have a product within the range of a float.
  template <class V> __device__ static Stats stats(const V& v) {
    const double size = v.largest([&](u32 k) { return v[k]; });
    return {1, 0, 0, size == 0 || (size > 1e-14 && size < 1e15) ? 1 : NOT_A_NUMBER};
  }
  template <class V> __device__ static double embed(const V& v, u32 k, const Stats& stats) {
    return v[k] * stats.scale;
  }
  template <class R> __device__ static void step(R* sums, R a, R b, Shape) { sums[0] -= a * b; }
};
