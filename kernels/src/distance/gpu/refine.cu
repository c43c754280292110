// Settles, in double precision, the cells that a fast kernel left as NaN.
// Defined by the host: METRIC, LEFT, RIGHT, PAIR_LANES, BLOCK.
#include "cells.cuh"
#include "metrics.cuh"

// A warp owns `share` flags, at most 32. It queues the NaN cells of the flagged runs, so that each of
// its groups of PAIR_LANES lanes has a pair however few cells a run holds.
extern "C" __global__ void refine(const LEFT* __restrict__ a, const RIGHT* __restrict__ b, u32 dim, double p,
                                  Cells cells, u32 share) {
  constexpr u32 GROUPS = WARP / PAIR_LANES;
  __shared__ uint2 queues[BLOCK / WARP][RUN + GROUPS];
  uint2* queue = queues[warp_id()];
  u32 queued = 0;

  const u64 first = grid_thread() / WARP * share, own = first + lane_id();
  const bool flagged = lane_id() < share && own < u64(cells.rows) * cells.runs() && cells.flags[own];
  const uint2 own_run = {u32(own / cells.runs()), u32(own % cells.runs() * RUN)};
  for (u32 runs = __ballot_sync(FULL_WARP, flagged); runs;) {
    const u32 row = __shfl_sync(FULL_WARP, own_run.x, __ffs(runs) - 1);
    const u32 start = __shfl_sync(FULL_WARP, own_run.y, __ffs(runs) - 1) + lane_id();
    runs &= runs - 1;
    float values[RUN / WARP];
#pragma unroll
    for (u32 i = 0; i < RUN / WARP; i++) {
      values[i] = start + i * WARP < cells.columns ? __ldcs(cells.at(row, start + i * WARP)) : 0;
    }
#pragma unroll
    for (u32 i = 0; i < RUN / WARP; i++) {
      const u32 unsure = __ballot_sync(FULL_WARP, isnan(values[i]));
      if (isnan(values[i])) queue[queued + __popc(unsure & ((1u << lane_id()) - 1))] = {row, start + i * WARP};
      queued += __popc(unsure);
    }
    __syncwarp();
    for (; queued >= (runs ? GROUPS : 1); queued -= min(queued, GROUPS)) {
      if (lane_id() / PAIR_LANES < queued) {
        const uint2 cell = queue[queued - 1 - lane_id() / PAIR_LANES];
        const double distance = pair_distance<METRIC, PAIR_LANES>(a + u64(cell.x) * dim, b + u64(cell.y) * dim, dim, p);
        if (lane_id() % PAIR_LANES == 0) *cells.at(cell.x, cell.y) = distance;
      }
      __syncwarp();
    }
  }
}
