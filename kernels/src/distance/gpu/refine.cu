// Settles, in double precision, the cells that a fast kernel left as NaN.
// Defined by the host: METRIC, LEFT, RIGHT, PAIR_LANES.
#include "cells.cuh"
#include "metrics.cuh"

// A warp owns `share` flags, at most 32. Its groups of PAIR_LANES lanes take the NaN cells of each flagged
// run in turn.
extern "C" __global__ void refine(const LEFT* a, const RIGHT* b, u32 dim, double p, Cells cells, u32 share) {
  const u64 first = grid_thread() / WARP * share, own = first + lane_id();
  const bool flagged = lane_id() < share && own < u64(cells.rows) * cells.runs() && cells.flags[own];
  for (u32 runs = __ballot_sync(FULL_WARP, flagged); runs; runs &= runs - 1) {
    const u64 run = first + __ffs(runs) - 1, row = run / cells.runs();
    const u32 start = run % cells.runs() * RUN, end = min(start + RUN, cells.columns);
    for (u32 from = start; from < end; from += WARP) {
      const u32 unsure = __ballot_sync(FULL_WARP, from + lane_id() < end && isnan(*cells.at(row, from + lane_id())));
      __syncwarp();
      for (u32 nth = lane_id() / PAIR_LANES; nth < __popc(unsure); nth += WARP / PAIR_LANES) {
        const u32 column = from + __fns(unsure, 0, nth + 1);
        const double distance = pair_distance<METRIC, PAIR_LANES>(a + row * dim, b + u64(column) * dim, dim, p);
        if (lane_id() % PAIR_LANES == 0) *cells.at(row, column) = distance;
      }
    }
  }
}
