// The passes over all rows: binning, gradients, routing and scores.
#include "tree.cuh"
#include "loss.cuh"

// A thread owns one block of features (blockIdx.y) of one row. `values` is [feature][row].
extern "C" __global__ void find_bins(const VALUE* values, u64 len, u32 features, const double* cuts, u64 rows,
                                     u64 first_row, uint4* bins) {
  u64 row = grid_thread();
  if (row >= len) return;
  u32 words[8] = {};
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) {
    u64 feature = blockIdx.y * LANES + lane;
    if (feature >= features) continue;
    double value = values[feature * len + row];
    u32 below = 0;
#pragma unroll
    for (int step = BINS / 2; step; step /= 2) below += value > cuts[feature * 256 + below + step - 1] ? step : 0;
    words[lane / 4] |= (isnan(value) ? 0 : below + 1) << lane % 4 * 8;
  }
  uint4* to = bins + 2 * (blockIdx.y * rows + first_row + row);
  to[0] = {words[0], words[1], words[2], words[3]}, to[1] = {words[4], words[5], words[6], words[7]};
}

extern "C" __global__ void start_scores(const double* starts, u64 rows, u64 len, double* scores) {
  if (grid_thread() < len) scores[grid_thread()] = starts[grid_thread() / rows];
}

// A thread owns a row. Also raises each class's largest gradient and hessian, as their bits.
extern "C" __global__ void gradients(const double* labels, const double* weights, const double* scores, u64 rows,
                                     u32 classes, Slopes* slopes, u32* largest) {
  u64 row = grid_thread();
  if (row >= rows) return;
  double weight = weights ? weights[row] : 1;
  OBJECTIVE(labels[row], scores + row, rows, classes, [&](u32 c, double gradient, double hessian) {
    const double both[2] = {gradient, hessian};
    Slopes own;
#pragma unroll
    for (int i = 0; i < PLANES - 1; i++) {
      own.of[i] = both[i] * weight;
      // Only the exponent matters, so few rows raise it. A stale read costs only a needless atomic.
      u32 exponent = __float_as_uint(own.of[i]) & 0x7f800000;
      if (exponent > __ldca(largest + 2 * c + i) && exponent > __ldcg(largest + 2 * c + i)) atomicMax(largest + 2 * c + i, exponent);
    }
    slopes[c * rows + row] = own;
  });
}

// A thread owns a row, and lists it for the root.
extern "C" __global__ void list_all(const Slopes* slopes, u64 rows, const u32* largest, Entry* entries) {
  if (grid_thread() < rows) entries[grid_thread()] = Units(largest).entry(grid_thread(), slopes[grid_thread()]);
}

// The node that a row goes on to.
__device__ inline u32 step(const Node* nodes, u32 id, const u8* bins, u64 rows, u64 row) {
  const Node* node = nodes + id;
  uint2 head = *(const uint2*)node;
  if (head.y == 0) return id;
  u32 bin = bins[(head.x / LANES * rows + row) * LANES + head.x % LANES];
  return head.y + !(node->left_bins[bin / 32] >> bin % 32 & 1);
}

constexpr int ROUTE_ITEMS = 8, LOCAL_PAIRS = 2048;
constexpr u32 UNLISTED = ~0u;

// A block owns a tile of rows, moves each one level down, and lists those that reach the smaller
// of two siblings. It claims the places of all its rows of a node at once, unless nodes are many.
extern "C" __global__ void __launch_bounds__(256)
    route(const u8* __restrict__ bins, u64 rows, const Node* __restrict__ nodes, const Level* level, Pair* pairs,
          const Slopes* __restrict__ slopes, const u32* largest, NODE_ID* __restrict__ row_nodes, Entry* __restrict__ entries) {
  __shared__ u32 claimed[LOCAL_PAIRS];
  const u32 first = level->first, count = level->nodes / 2, local = count <= LOCAL_PAIRS ? count : 0;
  const bool from_root = first == 1;
  if (count == 0 && !from_root) return;
  for (u32 i = threadIdx.x; i < local; i += 256) claimed[i] = 0;
  __syncthreads();
  auto row_of = [](int k) { return (u64(blockIdx.x) * ROUTE_ITEMS + k) * 256 + threadIdx.x; };
  u32 ids[ROUTE_ITEMS], places[ROUTE_ITEMS];
#pragma unroll
  for (int k = 0; k < ROUTE_ITEMS; k++) ids[k] = from_root || row_of(k) >= rows ? 0 : row_nodes[row_of(k)];
#pragma unroll
  for (int k = 0; k < ROUTE_ITEMS; k++) ids[k] = step(nodes, ids[k], bins, rows, min(row_of(k), rows - 1));
#pragma unroll
  for (int k = 0; k < ROUTE_ITEMS; k++) {
    places[k] = UNLISTED;
    if (row_of(k) >= rows) continue;
    row_nodes[row_of(k)] = ids[k];
    u32 pair = (ids[k] - first) / 2;
    if (ids[k] < first || __ldg(&pairs[pair].smaller) != (ids[k] - first) % 2) continue;
    places[k] = local ? atomicAdd(claimed + pair, 1) : atomicAdd(&pairs[pair].cursor, 1);
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < local; i += 256)
    if (claimed[i]) claimed[i] = atomicAdd(&pairs[i].cursor, claimed[i]);
  __syncthreads();
  const Units units(largest);
#pragma unroll
  for (int k = 0; k < ROUTE_ITEMS; k++)
    if (places[k] != UNLISTED)
      entries[places[k] + (local ? claimed[(ids[k] - first) / 2] : 0)] = units.entry(row_of(k), slopes[row_of(k)]);
}

// A thread owns a row, takes the last step to its leaf, and adds that to its score.
// `row_nodes` is null if the tree has one level.
extern "C" __global__ void add_leaves(const u8* bins, u64 rows, const Node* nodes, const NODE_ID* row_nodes, double* scores) {
  u64 row = grid_thread();
  if (row < rows) scores[row] += nodes[step(nodes, row_nodes ? row_nodes[row] : 0, bins, rows, row)].value;
}
