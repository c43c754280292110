// Readies rows for a search. Defined by the host: ROW_LANES, and what `packing.cuh` needs.
#include "candidates.cuh"
#include "packing.cuh"

// ROW_LANES lanes own a row, and clear its flag if the metric is not defined for it.
extern "C" __global__ void validate(const ELEMENT* values, u32 dim, u8* valid, u32 rows) {
  const u64 row = grid_thread() / ROW_LANES;
  if (row >= rows) return;
  const Vector<ELEMENT, ROW_LANES> vector = {values + row * dim, dim};
  if (!is_defined(vector) && threadIdx.x % ROW_LANES == 0) valid[row] = 0;
}

// The `Shuffle` of `../rows.rs`.
extern "C" __global__ void shuffle(uint3 shuffle, u32* picks) {
  if (grid_thread() < shuffle.y) picks[grid_thread()] = shuffle.x + grid_thread() * shuffle.z % shuffle.y;
}

#ifdef DOT

// A warp owns a column of the product, padding included.
extern "C" __global__ void pack_rows(Packing packing, u32 first, u32 end, const u8* valid, float* biases) {
  const u64 place = first + grid_thread() / WARP;
  float bias = NOT_A_NUMBER;
  if (place < end && valid[packing.picks[place]]) {
    bias = packing.warp_column(place);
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
  } else {
    packing.warp_query(slot, reaches[slot], norm, threshold);
  }
  if (lane_id() == 0) {
    // Scores say nothing about an outlier's neighbours, so it starts out overflowed.
    candidates.counts[slot] = isinf(norm) ? candidates.capacity + 1 : 0;
    candidates.thresholds[slot] = isinf(norm) ? NOT_A_NUMBER : threshold;
    candidates.norms[slot] = norm;
  }
}

#endif
