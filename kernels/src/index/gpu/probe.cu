// Chooses the lists that each query probes, and bundles the queries by list. Defined by the host: DOT.
#include "lists.cuh"
#include "pair.cuh"
#include "product.cuh"
#include "select.cuh"

// Every lane holds the sum.
__device__ inline u32 warp_count(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(FULL_WARP, value);
#else
  return warp_sum(value);
#endif
}

// Writes every query's score for every centre, as a key that is lower for a nearer centre.
struct Keys {
  StripGrid grid;
  const float *biases, *norms;
  u32* keys;
  u32 queries, stride, query;
  float weight[2];
  float2 bias[32];

  __device__ Strip strip(u32 index) const { return grid.strip(index); }
  __device__ __forceinline__ void begin(u32 row) {
    query = row;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      weight[r] = DOT && query + 8 * r < queries ? norms[query + 8 * r] : 1;
      if (!isfinite(weight[r])) weight[r] = 1;
    }
  }
  __device__ __forceinline__ void load(u32 column) {
#pragma unroll
    for (int j = 0; j < 32; j++) bias[j] = *(const float2*)(biases + column + 8 * j);
  }
  __device__ __forceinline__ void tile(u32 column, float (&sums)[128]) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      if (query + 8 * r >= queries) continue;
      uint2* to = (uint2*)(keys + u64(query + 8 * r) * stride + column);
#pragma unroll
      for (int j = 0; j < 32; j++) {
        to[4 * j] = {~ordered_key(fmaf(weight[r], bias[j].x, sums[4 * j + 2 * r])),
                     ~ordered_key(fmaf(weight[r], bias[j].y, sums[4 * j + 2 * r + 1]))};
      }
    }
  }
  __device__ void end() {}
};

extern "C" __global__ __launch_bounds__(PRODUCT_THREADS, 1) void score_centres(Halves queries, Halves centres, u32 slices,
                                                                               StripGrid grid, const float* biases,
                                                                               const float* norms, u32* keys, u32 count,
                                                                               u32 stride) {
  Keys epilogue = {grid, biases, norms, keys, count, stride};
  grid_product(queries, centres, slices, grid.count(), epilogue);
}

// Calls `visit(key, index)` with this thread's share of the keys, which are padded to a multiple of 4.
template <class F> __device__ void block_visit(const u32* keys, u32 count, F visit) {
#pragma unroll 4
  for (u32 i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x) {
    const uint4 four = *(const uint4*)(keys + i);
    visit(four.x, i);
    if (i + 1 < count) visit(four.y, i + 1);
    if (i + 2 < count) visit(four.z, i + 2);
    if (i + 3 < count) visit(four.w, i + 3);
  }
}

// The most lists that are ranked by comparing each with each.
constexpr u32 SHORTLIST = 512;

// A block owns a query, and picks its `depth` nearest of `count` lists; the lower list wins a tie. If
// there are `loads`, it counts each list's pairs there, and `tickets` gets each pair's place among them.
extern "C" __global__ void select_probes(const u32* keys, u32 count, u32 stride, u32 depth, u32* probes, u32* loads,
                                         u32* tickets) {
  __shared__ u32 next, least[SHORTLIST], bound;
  __shared__ u64 shortlist[SHORTLIST];
  keys += u64(blockIdx.x) * stride;
  auto pick = [&](u32 probe, u32 list) {
    const u64 pair = u64(blockIdx.x) * depth + probe;
    probes[pair] = list;
    if (loads) tickets[pair] = atomicAdd(loads + list, 1);
  };
  if (threadIdx.x == 0) next = 0;

  // At least `depth` keys are within the depth-th least of the threads' own least keys, and few more.
  if (2 * depth <= blockDim.x && 4 * blockDim.x <= count) {
    u32 own = ~0u;
    block_visit(keys, count, [&](u32 key, u32) { own = min(own, key); });
    least[threadIdx.x] = own;
    __syncthreads();
    // One warp finds the leading bits of that key, one by one.
    if (warp_id() == 0) {
      u32 held[SHORTLIST / WARP], found = 0;
#pragma unroll
      for (u32 i = 0; i < SHORTLIST / WARP; i++) held[i] = i * WARP < blockDim.x ? least[i * WARP + lane_id()] : ~0u;
#pragma unroll 1
      for (u32 bit = 1u << 31; bit >= 1u << 10; bit /= 2) {
        u32 below = 0;
#pragma unroll
        for (u32 i = 0; i < SHORTLIST / WARP; i++) below += held[i] < (found | bit);
        if (warp_count(below) < depth) found |= bit;
      }
      bound = found | (1u << 10) - 1;
    }
    __syncthreads();
    const u32 most = bound;
    block_visit(keys, count, [&](u32 key, u32 list) {
      if (key > most) return;
      const u32 place = atomicAdd(&next, 1);
      if (place < SHORTLIST) shortlist[place] = u64(key) << 32 | list;
    });
    __syncthreads();
    const u32 listed = next;
    if (listed <= SHORTLIST) {
      for (u32 i = threadIdx.x; i < listed; i += blockDim.x) {
        u32 rank = 0;
#pragma unroll 4
        for (u32 j = 0; j < listed; j++) rank += shortlist[j] < shortlist[i];
        if (rank < depth) pick(rank, u32(shortlist[i]));
      }
      return;
    }
    __syncthreads();
    if (threadIdx.x == 0) next = 0;
  }

  const Selected<u32> last = block_select<u32>(count, depth, [&](u32 i) { return keys[i]; });
  u32 last_list = ~0u;
  if (last.equal > last.wanted) {
    last_list = block_select<u32>(count, last.wanted, [&](u32 i) { return keys[i] == last.key ? i : ~0u; }).key;
  }
  for (u32 list = threadIdx.x; list < count; list += blockDim.x) {
    if (keys[list] < last.key || (keys[list] == last.key && list <= last_list)) pick(atomicAdd(&next, 1), list);
  }
}

// One block makes the bundles of all lists, and replaces each list's load by its first bundle.
extern "C" __global__ void make_bundles(const u32* starts, u32 count, u32* loads, Bundles table) {
  u32 made = 0;
  for (u32 start = 0; start < count; start += blockDim.x) {
    const u32 list = start + threadIdx.x, load = list < count ? loads[list] : 0;
    const uint2 columns = load ? uint2{starts[list], starts[list + 1]} : uint2{};
    u32 total, bundle = made + block_exclusive_sum((load + TILE_ROWS - 1) / TILE_ROWS, total);
    if (list < count) loads[list] = bundle;
    for (u32 done = 0; done < load; done += TILE_ROWS) {
      table.bundles[bundle++] = {columns.x, columns.y, min(load - done, u32(TILE_ROWS))};
    }
    made += total;
  }
  if (threadIdx.x == 0) *table.count = made;
}

// A thread owns a pair.
extern "C" __global__ void fill_bundles(const u32* probes, const u32* tickets, u32 pairs, const u32* firsts,
                                        Bundles table) {
  const u64 pair = grid_thread();
  if (pair < pairs) table.pairs[firsts[probes[pair]] * TILE_ROWS + tickets[pair]] = pair;
}

// A warp owns one of the `each` lists that are given for every query, and replaces it by the number of
// lists that the query would probe first.
extern "C" __global__ void rank_lists(const u32* keys, u32 count, u32 stride, u32 each, u64 total, u32* lists) {
  const u64 place = grid_thread() / WARP;
  if (place >= total) return;
  keys += place / each * stride;
  const u32 list = lists[place], own = keys[list];
  u32 before = 0;
#pragma unroll 8
  for (u32 other = lane_id(); other < count; other += WARP) before += keys[other] < own || (keys[other] == own && other < list);
  before = warp_count(before);
  if (lane_id() == 0) lists[place] = before;
}
