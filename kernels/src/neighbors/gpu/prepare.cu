// Readies rows for a search. Defined by the host: METRIC, ELEMENT, ROW_LANES, DOT, QUERY_SIZE.
#include "bound.cuh"
#include "candidates.cuh"
#include "metrics.cuh"
#include "product.cuh"

// ROW_LANES lanes own a row, and clear its flag if the metric is not defined for it.
extern "C" __global__ void validate(const ELEMENT* values, u32 dim, u8* valid, u32 rows) {
  const u64 row = grid_thread() / ROW_LANES;
  if (row >= rows) return;
  const Vector<ELEMENT, ROW_LANES> vector = {values + row * dim, dim};
  bool defined = isfinite(vector.largest([&](u32 k) { return vector[k]; }));
  // Only the metrics that normalise each vector refuse finite ones.
  if constexpr (METRIC::RESCALE == Rescale::Apart) {
    defined = defined && !isnan(pair_distance<METRIC, ROW_LANES>(vector.values, vector.values, dim, 0));
  }
  if (!defined && threadIdx.x % ROW_LANES == 0) valid[row] = 0;
}

// The `Shuffle` of `../rows.rs`.
extern "C" __global__ void shuffle(uint3 shuffle, u32* picks) {
  if (grid_thread() < shuffle.y) picks[grid_thread()] = shuffle.x + grid_thread() * shuffle.z % shuffle.y;
}

#ifdef DOT

using Row = Vector<ELEMENT, WARP>;

// The rows to pack, and the frame to put them in.
struct Packing {
  const ELEMENT* values;
  const u32* picks;
  const double* centre;
  double scale;
  Bound bound;
  Halves to;
  u32 dim, width;

  __device__ Row row(u64 place) const { return {values + u64(picks[place]) * dim, dim}; }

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
    const Stats stats = DOT ? Stats() : METRIC::stats(vector);
    return warp_round(place, dim, [&](u32 k) { return (METRIC::embed(vector, k, stats) - centre[k]) * scale; });
  }

  __device__ void warp_clear(u64 place) const {
    warp_round(place, 0, [](u32) { return 0.0; });
  }
};

// A warp owns a column of the product, padding included. Its bias is what it adds to its products.
extern "C" __global__ void pack_rows(Packing packing, u32 first, u32 end, const u8* valid, float* biases) {
  const u64 place = first + grid_thread() / WARP;
  float bias = NOT_A_NUMBER;
  if (place < end && valid[packing.picks[place]]) {
    const float squared = packing.warp_place(place);
    bias = isinf(squared) ? INFINITE : DOT ? __double2float_ru(packing.bound.slack(sqrt(double(squared)))) : -squared / 2;
  } else {
    packing.warp_clear(place);
  }
  if (lane_id() == 0) biases[place] = bias;
}

// A warp owns a slot, padding included, and starts its candidates. `reaches` are the queries' limits
// in the frame.
extern "C" __global__ void pack_queries(Packing packing, const double* reaches, Candidates candidates) {
  const u64 slot = grid_thread() / WARP;
  float norm = 1, threshold = NOT_A_NUMBER;
  if (slot >= candidates.slots) {
    packing.warp_clear(slot);
  } else if (DOT) {
    const Row vector = packing.row(slot);
    const double gain = QUERY_SIZE / vector.largest([&](u32 k) { return vector[k]; });
    const double offset = vector.sum([&](u32 k) { return vector[k] * gain * packing.centre[k]; });
    norm = sqrtf(packing.warp_round(slot, packing.dim, [&](u32 k) { return vector[k] * gain; }));
    threshold = fmaxf(__double2float_rd((-reaches[slot] * gain - offset) * packing.scale), -INFINITE);
  } else {
    norm = sqrtf(packing.warp_place(slot));
    threshold = fmaxf(__double2float_rd(packing.bound.floor(norm, reaches[slot])), -INFINITE);
  }
  if (lane_id() == 0) {
    // Scores say nothing about an outlier's neighbours, so it starts out overflowed.
    candidates.counts[slot] = isinf(norm) ? candidates.capacity + 1 : 0;
    candidates.thresholds[slot] = isinf(norm) ? NOT_A_NUMBER : threshold;
    candidates.norms[slot] = norm;
  }
}

#endif
