// Pruning by detours; see `prune.rs`. Defined by the host: NEIGHBORS, DEGREE, WARPS.
#include "common.cuh"

constexpr u32 NONE = ~0u;
constexpr u32 SLOTS = 8 * NEIGHBORS;

__device__ inline u32 first_slot(u32 node) { return __umulhi(node * 0x9e3779b1u, SLOTS); }

// A warp owns a node, and keeps the ranks of its neighbours in a hash table.
extern "C" __global__ void prune(const u32* __restrict__ nearest, u32 count, u32* pruned) {
  __shared__ u32 all_nodes[WARPS][SLOTS], all_keys[WARPS][NEIGHBORS];
  __shared__ u8 all_ranks[WARPS][SLOTS];
  const u64 node = grid_thread() / WARP;
  if (node >= count) return;
  const u32* own = nearest + node * NEIGHBORS;
  u32 *nodes = all_nodes[warp_id()], *keys = all_keys[warp_id()];
  u8* ranks = all_ranks[warp_id()];
  for (u32 slot = lane_id(); slot < SLOTS; slot += WARP) nodes[slot] = NONE;
  __syncwarp();
  // A key is the number of detours above the rank.
  for (u32 rank = lane_id(); rank < NEIGHBORS; rank += WARP) {
    keys[rank] = (own[rank] == NONE ? NEIGHBORS << 8 : 0) | rank;
    if (own[rank] == NONE) continue;
    u32 slot = first_slot(own[rank]);
    while (atomicCAS(nodes + slot, NONE, own[rank]) != NONE) slot = (slot + 1) % SLOTS;
    ranks[slot] = rank;
  }
  __syncwarp();

#pragma unroll 4
  for (u32 pair = lane_id(); pair < NEIGHBORS * NEIGHBORS; pair += WARP) {
    const u32 first = pair / NEIGHBORS, second = pair % NEIGHBORS;
    const u32 other = own[first] == NONE ? NONE : nearest[u64(own[first]) * NEIGHBORS + second];
    u32 slot = first_slot(other);
    while (nodes[slot] != NONE && nodes[slot] != other) slot = (slot + 1) % SLOTS;
    if (nodes[slot] != NONE && ranks[slot] > max(first, second)) atomicAdd(keys + ranks[slot], 1 << 8);
  }
  __syncwarp();

  for (u32 rank = lane_id(); rank < NEIGHBORS; rank += WARP) {
    u32 place = 0;
    for (u32 other = 0; other < NEIGHBORS; other++) place += keys[other] < keys[rank];
    if (place < DEGREE) pruned[node * DEGREE + place] = own[rank];
  }
}
