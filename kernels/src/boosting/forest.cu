// Prediction, as in forest.rs.
#include "common.cuh"

constexpr int SIDE_BY_SIDE = 4;

struct __align__(16) Node {
  double value;
  u32 feature, left;
};

__device__ inline bool goes_left(Node node, double value, const u32* sets) {
  if (node.feature & CATEGORICAL) {
    u64 set = __double_as_longlong(node.value);
    u32 code = __double2uint_rz(value);
    return value > -1 && code / 32 < u32(set) && sets[(set >> 32) + code / 32] >> code % 32 & 1;
  }
  bool is_missing = isnan(value) || (node.feature & ZERO_IS_MISSING && fabs(value) <= double(1e-35f));
  return is_missing ? node.feature & NAN_LEFT : value <= node.value;
}

// A thread owns a row, and a block one group of iterations (blockIdx.y) of one output (blockIdx.z).
// `values` is [feature][row]. In shared memory a row stays in one bank, whichever feature it needs.
extern "C" __global__ void __launch_bounds__(THREADS)
    walk_trees(const VALUE* values, u64 rows, u32 features, const Node* __restrict__ nodes, const u32* sets,
               const uint2* roots, u32 trees, double* sums) {
  extern __shared__ VALUE tile[];
  const u64 row = grid_thread();
  if (row >= rows) return;
  if (IN_SHARED)
    for (u32 feature = 0; feature < features; feature++) tile[feature * THREADS + threadIdx.x] = values[feature * rows + row];
  const u32 outputs = gridDim.z, first = blockIdx.y * GROUP * outputs;
  double sum = 0;
  // Each step waits for its node, so several trees are walked side by side.
  const u32 end = min(trees, first + GROUP * outputs);
  for (u32 tree = first + blockIdx.z; tree < end; tree += SIDE_BY_SIDE * outputs) {
    Node at[SIDE_BY_SIDE];
    u32 depth = 0;
#pragma unroll
    for (int i = 0; i < SIDE_BY_SIDE; i++) {
      const uint2 root = roots[min(tree + i * outputs, end - 1)];
      at[i] = nodes[root.x], depth = max(depth, root.y);
    }
    for (; depth; depth--) {
#pragma unroll
      for (int i = 0; i < SIDE_BY_SIDE; i++) {
        u32 feature = at[i].feature >> FLAG_BITS;
        VALUE value = IN_SHARED ? tile[feature * THREADS + threadIdx.x] : values[feature * rows + row];
        u32 next = at[i].left + !goes_left(at[i], value, sets);
        if (!(at[i].feature & LEAF)) at[i] = nodes[next];
      }
    }
#pragma unroll
    for (int i = 0; i < SIDE_BY_SIDE; i++)
      if (tree + i * outputs < end) sum += at[i].value;
  }
  sums[(blockIdx.y * rows + row) * outputs + blockIdx.z] = sum;
}

// A thread owns one score, and leaves its total in the first group.
extern "C" __global__ void add_groups(double* sums, u64 len, u32 groups) {
  if (grid_thread() >= len) return;
  double total = 0;
  for (u32 group = 0; group < groups; group++) total += sums[group * len + grid_thread()];
  sums[grid_thread()] = total;
}
