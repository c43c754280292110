// Readies rows and queries for the tile product. Defined by the host: what `packing.cuh` needs.
#include "packing.cuh"

// A warp owns a column. Those from `count` on, and those whose pick is NO_ROW, are padding.
extern "C" __global__ void pack_columns(Packing packing, u32 count, u32 padded, float* biases) {
  const u64 place = grid_thread() / WARP;
  if (place >= padded) return;
  float bias = NOT_A_NUMBER;
  if (place < count && (!packing.picks || packing.picks[place] != NO_ROW)) bias = packing.warp_column(place);
  else packing.warp_clear(place);
  if (lane_id() == 0) biases[place] = bias;
}

// A warp owns a query, or padding. The norm of an invalid query is NaN. `fits` may be null, and else
// says which queries have the right length.
extern "C" __global__ void pack_queries(Packing packing, u32 count, u32 padded, const u8* fits, double reach,
                                        float* norms, float* thresholds) {
  const u64 place = grid_thread() / WARP;
  if (place >= padded) return;
  float norm = NOT_A_NUMBER, threshold = NOT_A_NUMBER;
  if (place < count && (!fits || fits[place]) && is_defined(packing.row(place))) {
    packing.warp_query(place, reach, norm, threshold);
  } else {
    packing.warp_clear(place);
  }
  if (lane_id() == 0) norms[place] = norm, thresholds[place] = isinf(norm) ? NOT_A_NUMBER : threshold;
}

// A thread owns a column, and hides it unless its row's bit is set.
extern "C" __global__ void mask_columns(const u32* rows, const float* biases, const u32* eligible, u32 count, u32 padded,
                                        float* masked) {
  const u64 column = grid_thread();
  if (column >= padded) return;
  const u32 row = column < count ? rows[column] : NO_ROW;
  const u32 word = row == NO_ROW ? 0 : eligible[row / 32];
  masked[column] = word & 1u << row % 32 ? biases[column] : NOT_A_NUMBER;
}
