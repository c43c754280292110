// The distance matrix by element-wise tiles. Defined by the host: METRIC, WORD.
#include "cells.cuh"
#include "tile.cuh"

// A block owns one tile. Blocks that run together share their columns.
extern "C" __global__ __launch_bounds__(DISTANCE_THREADS, 2) void tiled(TileOperand<WORD> a, TileOperand<WORD> b,
                                                                        float p, Cells cells) {
  const u32 row_tiles = (cells.rows + DISTANCE_TILE - 1) / DISTANCE_TILE;
  distance_tile<METRIC>(a, b, blockIdx.x % row_tiles * DISTANCE_TILE, blockIdx.x / row_tiles * DISTANCE_TILE, p,
                        [&](u32 row, u32 column, const float (&distances)[4]) { cells.store(row, column, distances); });
}
