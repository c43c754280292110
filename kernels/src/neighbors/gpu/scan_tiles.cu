// Finds candidates by element-wise tiles, under any metric. A score is minus the tile's distance.
#include "candidates.cuh"
#include "tile.cuh"

// A block owns one tile of the columns [first, end). Blocks that run together share their columns.
extern "C" __global__ __launch_bounds__(DISTANCE_THREADS, 2) void scan_tiles(TileOperand<WORD> queries,
                                                                             TileOperand<WORD> rows, float p, u32 first,
                                                                             u32 end, const u32* picks, const u8* valid,
                                                                             Candidates candidates) {
  const u32 row_tiles = (candidates.slots + DISTANCE_TILE - 1) / DISTANCE_TILE;
  auto filter = [&](u32 slot, u32 column, const float (&distances)[4]) {
    const float threshold = slot < candidates.slots ? __ldg(candidates.thresholds + slot) : NOT_A_NUMBER;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const float score = fminf(-distances[i], INFINITE);
      if (score >= threshold && column + i < end && valid[picks[column + i]]) {
        const u32 place = atomicAdd(candidates.counts + slot, 1);
        if (place < candidates.capacity) candidates.of(slot)[place] = {score, column + i};
      }
    }
  };
  distance_tile<METRIC>(queries, rows, blockIdx.x % row_tiles * DISTANCE_TILE,
                        first + blockIdx.x / row_tiles * DISTANCE_TILE, p, filter);
}
