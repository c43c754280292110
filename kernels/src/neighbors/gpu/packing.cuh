// Rows into operands of the tile product. Defined by the host: METRIC, ELEMENT, QUERY_SIZE and, if rows
// are packed, DOT and IMAGE: the metric whose embedding they take.
#pragma once
#include "bound.cuh"
#include "metrics.cuh"
#include "product.cuh"

// Whether the metric is defined for the vector.
template <int LANES> __device__ bool is_defined(const Vector<ELEMENT, LANES>& vector) {
  bool defined = isfinite(vector.largest([&](u32 k) { return vector[k]; }));
  // Only the metrics that normalise each vector refuse finite ones.
  if constexpr (METRIC::RESCALE == Rescale::Apart) {
    defined = defined && !isnan(pair_distance<METRIC, LANES>(vector.values, vector.values, vector.dim, 0));
  }
  return defined;
}

#ifdef DOT

using Row = Vector<ELEMENT, WARP>;

// The rows to pack, and the frame to put them in.
struct Packing {
  const ELEMENT* values;
  // Null if the rows are packed in their own order.
  const u32* picks;
  const double* centre;
  double scale;
  Bound bound;
  Halves to;
  u32 dim, width;

  __device__ Row row(u64 place) const { return {values + (picks ? picks[place] : place) * dim, dim}; }

  // Writes value(k) for k < count, and zeros after it. Every lane holds the squared norm of what was
  // written, or infinity for an outlier.
  template <class F> __device__ float warp_round(u64 place, u32 count, F value) const {
    constexpr float MOST_HALF = 65504;
    float squared = 0;
    auto clamped = [&](u32 k) {
      const float exact = k < count ? value(k) : 0;
      if (fabsf(exact) <= MOST_HALF) return exact;
      squared = INFINITE;
      return 0.0f;
    };
#pragma unroll 4
    for (u32 k = 2 * lane_id(); k < width; k += 2 * WARP) {
      const u32 pair = to_half_pair(clamped(k), clamped(k + 1));
      *(u32*)to.at(place, k) = pair;
      const float2 rounded = from_half_pair(pair);
      squared += rounded.x * rounded.x + rounded.y * rounded.y;
    }
    return warp_sum(squared);
  }

  __device__ float warp_place(u64 place) const {
    const Row vector = row(place);
    const Stats stats = DOT ? Stats() : IMAGE::stats(vector);
    return warp_round(place, dim, [&](u32 k) { return (IMAGE::embed(vector, k, stats) - centre[k]) * scale; });
  }

  __device__ void warp_clear(u64 place) const {
    warp_round(place, 0, [](u32) { return 0.0; });
  }

  // Packs a column of the product, and returns its bias: what it adds to its products.
  __device__ float warp_column(u64 place) const {
    const float squared = warp_place(place);
    return isinf(squared) ? INFINITE : DOT ? __double2float_ru(bound.slack(sqrt(double(squared)))) : -squared / 2;
  }

  // Packs a query whose limit in the frame is `reach`. An outlier's norm is infinite.
  __device__ void warp_query(u64 place, double reach, float& norm, float& threshold) const {
    double least;
    if (DOT) {
      const Row vector = row(place);
      const double gain = QUERY_SIZE / vector.largest([&](u32 k) { return vector[k]; });
      const double offset = vector.sum([&](u32 k) { return vector[k] * gain * centre[k]; });
      norm = sqrtf(warp_round(place, dim, [&](u32 k) { return vector[k] * gain; }));
      least = (-reach * gain - offset) * scale;
    } else {
      norm = sqrtf(warp_place(place));
      least = bound.floor(norm, reach);
    }
    threshold = fmaxf(__double2float_rd(least), -INFINITE);
  }
};

#endif
