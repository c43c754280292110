// The distance matrix on tensor cores, for metrics that are products.
// Defined by the host: METRIC, ELEMENT (for `split`), DOT.
//
// Each embedded and centred value x is split into halves, x = hi + lo to 22 bits. With the rows
// laid out as (lo, hi, hi) on the left and (hi, lo, hi) on the right, one half-precision product
// gives lo·hi + hi·lo + hi·hi. Tensor cores truncate as they add, so the large terms come last.
#include "cells.cuh"
#include "metrics.cuh"
#include "product.cuh"

// The squared length of a row, and the power of two by which its halves were divided.
struct alignas(8) Size {
  float squared, scale;
};

#ifdef ELEMENT

// A warp owns a row, of the padding too. Each part is `part` elements long, and the three are padded
// to `width`. The rows of the right operand are permuted within each 16, so that a thread of the
// product holds four adjacent columns.
extern "C" __global__ void split(const ELEMENT* values, u32 rows, u32 dim, const double* centre, u32 is_right,
                                 u32 part, u32 width, Halves to, Size* sizes) {
  const u64 row = grid_thread() / WARP;
  const u64 place = is_right ? (row & ~14ull) | (row & 2) << 2 | (row & 12) >> 1 : row;
  const Vector<ELEMENT, WARP> vector = {values + row * dim, row < rows ? dim : 0};
  const Stats stats = row < rows ? METRIC::stats(vector) : Stats();
  auto value = [&](u32 k) { return k < vector.dim ? METRIC::embed(vector, k, stats) - centre[k] : 0; };

  // Scaled to a length below 2^15, no value overflows a half, and a `lo` that underflows is negligible.
  const double squared = vector.sum([&](u32 k) { return value(k) * value(k); });
  const int exponent = squared > 1e-60 && squared < 1e60 ? (ilogb(squared) >> 1) - 14 : 0;
  const double factor = scalbn(1.0, -exponent);
  for (u32 k = 2 * lane_id(); k < part; k += 2 * WARP) {
    const float x = value(k) * factor, y = value(k + 1) * factor;
    const u32 hi = to_half_pair(x, y);
    const u32 lo = to_half_pair(x - from_half_pair(hi).x, y - from_half_pair(hi).y);
    *(u32*)to.at(place, k) = is_right ? hi : lo;
    *(u32*)to.at(place, part + k) = is_right ? lo : hi;
    *(u32*)to.at(place, 2 * part + k) = hi;
  }
  for (u32 k = 3 * part + 2 * lane_id(); k < width; k += 2 * WARP) *(u32*)to.at(place, k) = 0;
  if (lane_id() == 0) sizes[row] = {float(squared), scalbnf(1, exponent)};
}

#else

struct Distances {
  StripGrid grid;
  const Size *a_sizes, *b_sizes;
  // The product's error, over the share of a squared distance that may be wrong.
  float doubt;
  Cells cells;
  u32 row;
  Size own[2];

  __device__ Strip strip(u32 index) const { return grid.strip(index); }
  __device__ void begin(u32 first) { row = first, own[0] = a_sizes[row], own[1] = a_sizes[row + 8]; }
  __device__ void load(u32 column) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(b_sizes + column / TILE_COLUMNS * TILE_COLUMNS + lane_id() * 8));
  }
  __device__ void end() {}

  __device__ __forceinline__ float distance(float sum, Size a, Size b) const {
    const float product = sum * a.scale * b.scale;
#if DOT
    return 0 - product;
#else
    const float lengths = a.squared + b.squared, squared = lengths - 2 * product;
    return unless_below(squared, lengths * doubt + METRIC::LEAST_SQUARED<double>, METRIC::from_squared(squared));
#endif
  }

  __device__ __forceinline__ void tile(u32 column, float (&sums)[128]) {
    column += column % 8;
#pragma unroll
    for (int j = 0; j < 16; j++) {
      struct alignas(16) Four {
        Size sizes[4];
      };
      const Four others = *(const Four*)(b_sizes + column + 16 * j);
#pragma unroll
      for (int r = 0; r < 2; r++) {
        float distances[4];
#pragma unroll
        for (int c = 0; c < 4; c++) {
          distances[c] = distance(sums[8 * j + 4 * (c / 2) + 2 * r + c % 2], own[r], others.sizes[c]);
        }
        cells.store(row + 8 * r, column + 16 * j, distances);
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(PRODUCT_THREADS, 1) void multiply(Halves a, const Size* a_sizes, Halves b,
                                                                          const Size* b_sizes, u32 slices,
                                                                          StripGrid grid, float doubt, Cells cells) {
  Distances distances = {grid, a_sizes, b_sizes, doubt, cells};
  grid_product(a, b, slices, grid.count(), distances);
}

#endif
