// The layouts and arithmetic of tree.rs. CONSTANT_HESSIAN compiles the hessians out.
#pragma once
#include "common.cuh"

// The bins of a row come in blocks of 32 features, one sector each: [block][row][feature].
// A histogram is [node][block][plane][bin][feature], whose planes are count, gradient and hessian.
constexpr int LANES = 32, PLANES = CONSTANT_HESSIAN ? 2 : 3, PLANE = BINS * LANES;

struct Sums {
  i64 count, gradient, hessian;
  __device__ Sums operator+(Sums b) const { return {count + b.count, gradient + b.gradient, hessian + b.hessian}; }
  __device__ Sums operator-(Sums b) const { return {count - b.count, gradient - b.gradient, hessian - b.hessian}; }
};

struct Limits {
  i64 least_rows;
  double least_hessian, lambda, learning_rate;
};

struct Node {
  u32 feature, left, left_bins[8];
  double gain, value, weight;
  i64 count;
};

struct Level {
  u32 first, nodes, listed;
};

// Two siblings, and where the rows of the smaller are listed.
struct Pair {
  u32 parent, smaller, start, end, cursor;
};

// A listed row.
struct __align__(CONSTANT_HESSIAN ? 8 : 4) Entry {
  u32 row;
  i32 slopes[PLANES - 1];
};

struct __align__(4 * (PLANES - 1)) Slopes {
  float of[PLANES - 1];
};

struct Units {
  double gradient, hessian;

  // `largest` holds the bits of the largest gradient and hessian.
  __device__ Units(const u32* largest) {
    auto unit = [](u32 bits) { return __longlong_as_double(u64((bits >> 23) + 1023 - 127 - 18) << 52); };
    gradient = unit(largest[0]), hessian = unit(CONSTANT_HESSIAN ? __float_as_uint(1) : largest[1]);
  }

  __device__ Entry entry(u32 row, Slopes slopes) const {
    constexpr double LARGEST = (1 << 19) - 1;
    auto round = [](float slope, double unit, double least) {
      double inverse = __longlong_as_double((2046ll << 52) - __double_as_longlong(unit));
      return __double2int_rn(min(max(slope * inverse, least), LARGEST));
    };
    Entry entry{row, {round(slopes.of[0], gradient, -LARGEST)}};
#if !CONSTANT_HESSIAN
    entry.slopes[1] = round(slopes.of[1], hessian, 1);
#endif
    return entry;
  }
};
