// The distance matrix, as the fast kernels write it.
#pragma once
#include "common.cuh"

// A fast kernel writes NaN where it is unsure, and flags that run of RUN cells for `refine`.
struct Cells {
  float* values;
  u8* flags;
  u32 rows, columns;

  __device__ u32 runs() const { return (columns + RUN - 1) / RUN; }
  __device__ float* at(u64 row, u32 column) const { return values + row * columns + column; }

  // Writes the cells that exist, of four from a multiple of 4. The stores stream past the cache,
  // which is better spent on the operands.
  __device__ __forceinline__ void store(u32 row, u32 column, const float (&cells)[4]) const {
    const bool exists = row < rows && column < columns;
    const bool unsure = isnan(cells[0] + cells[1] + cells[2] + cells[3]);
    if (exists && columns % 4 == 0) __stcs((float4*)at(row, column), {cells[0], cells[1], cells[2], cells[3]});
    if (!exists || (columns % 4 == 0 && !unsure)) return;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      if (columns % 4 && column + i < columns) at(row, column)[i] = cells[i];
    }
    if (unsure) flags[u64(row) * runs() + column / RUN] = 1;
  }
};
