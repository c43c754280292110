// The smallest use of the tile product: it writes the whole matrix.
#include "product.cuh"

// One thread owns two adjacent elements.
extern "C" __global__ void pack(const float* values, u32 rows, u32 dim, Halves to, u32 slices) {
  const u64 row = grid_thread() / (slices * SLICE / 2);
  const u32 element = grid_thread() % (slices * SLICE / 2) * 2;
  if (row >= to.rows) return;
  auto value = [&](u32 i) { return row < rows && i < dim ? values[row * dim + i] : 0.0f; };
  *(u32*)to.at(row, element) = to_half_pair(value(element), value(element + 1));
}

struct Store {
  StripGrid grid;
  float* matrix;
  u64 width;
  u32 row;

  __device__ Strip strip(u32 index) const { return grid.strip(index); }
  __device__ void begin(u32 first) { row = first; }
  __device__ void load(u32) {}
  __device__ __forceinline__ void tile(u32 column, float (&sums)[128]) {
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      *(float2*)(matrix + (row + i % 4 * 4) * width + column + i / 4 * 8) = {sums[i], sums[i + 1]};
    }
  }
  __device__ void end() {}
};

extern "C" __global__ __launch_bounds__(PRODUCT_THREADS, 1) void multiply(Halves a, Halves b, u32 slices,
                                                                          StripGrid grid, float* matrix) {
  Store store = {grid, matrix, b.rows};
  grid_product(a, b, slices, grid.count(), store);
}
