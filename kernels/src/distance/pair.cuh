// The distance of one pair in double precision, as `pair.rs` computes it on the CPU.
//
// LANES adjacent lanes (a power of two) share a pair. They make every call here together, and each
// of them holds every result.
#pragma once
#include "common.cuh"

#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define INFINITE __int_as_float(0x7f800000)

struct Half {
  u16 bits;

  __device__ operator double() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

template <int LANES, class T, class Join> __device__ T lanes_reduce(T value, Join join) {
  const u32 group = FULL_WARP >> (WARP - LANES) << (lane_id() / LANES * LANES);
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) value = join(value, __shfl_xor_sync(group, value, step));
  return value;
}

// A vector whose values are multiplied by `scale`, a power of two, as they are read.
template <class T, int LANES> struct Vector {
  const T* values;
  u32 dim;
  double scale = 1;

  __device__ double operator[](u32 k) const { return double(values[k]) * scale; }

  // Calls `visit` with this lane's share of the positions.
  template <class F> __device__ void each(F visit) const {
    // Unrolled by hand: the compiler's own form tests between the steps, and so has one load in flight.
    u32 k = lane_id() % LANES;
#pragma unroll 1
    for (; k + 3 * LANES < dim; k += 4 * LANES) {
      // With this the steps share one address.
      __builtin_assume(k < 1u << 31);
#pragma unroll
      for (u32 step = 0; step < 4; step++) visit(k + step * LANES);
    }
#pragma unroll 1
    for (; k < dim; k += LANES) visit(k);
  }
  __device__ static double total(double part) {
    return lanes_reduce<LANES>(part, [](double x, double y) { return x + y; });
  }
  template <class F> __device__ double sum(F term) const {
    double part = 0;
    each([&](u32 k) { part += term(k); });
    return total(part);
  }
  // The largest magnitude of a term, or NaN: as integers, magnitudes keep their order below NaN.
  template <class F> __device__ double largest(F term) const {
    i64 bits = 0;
    each([&](u32 k) { bits = max(bits, __double_as_longlong(term(k)) & 0x7fffffffffffffffll); });
    return __longlong_as_double(lanes_reduce<LANES>(bits, [](i64 x, i64 y) { return max(x, y); }));
  }
  // The power of two at or just below the largest value.
  __device__ double magnitude() const {
    const i64 bits = __double_as_longlong(largest([&](u32 k) { return (*this)[k]; }));
    return __longlong_as_double(max(bits & 0x7ffll << 52, 1ll << 52));
  }
  __device__ Vector over(double divisor) const { return {values, dim, 1 / divisor}; }
};

// How to bring vectors into range when a formula gives NaN; see `Rescale` in `metric.rs`.
enum class Rescale { Never, Together, Apart, Bilinear };

template <class M, class A, class B> __device__ __noinline__ double rescaled_distance(A a, B b, double p) {
  double a_scale = a.magnitude(), b_scale = b.magnitude();
  if (M::RESCALE == Rescale::Together) a_scale = b_scale = fmax(a_scale, b_scale);
  const double distance = M::formula(a.over(a_scale), b.over(b_scale), p);
  return M::RESCALE == Rescale::Bilinear ? distance * a_scale * b_scale : distance;
}

// The distance under the metric M of `metrics.cuh`. If a vector is invalid it is NaN, or infinity
// where the vector holds one. `p` is Minkowski's order.
template <class M, int LANES, class A, class B>
__device__ double pair_distance(const A* a_values, const B* b_values, u32 dim, double p) {
  const Vector<A, LANES> a = {a_values, dim};
  const Vector<B, LANES> b = {b_values, dim};
  const double distance = M::formula(a, b, p);
  if constexpr (M::RESCALE != Rescale::Never) {
    if (isnan(distance)) return rescaled_distance<M>(a, b, p);
  }
  return distance;
}
