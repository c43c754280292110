// A counting sort of rows by group, from many pieces into one array. The order within a group is
// arbitrary. A block owns a span of one piece: blockIdx.y is the piece.
#include "rows.cuh"

struct Piece {
  const Row* rows;
  const u8* ids;
  u32 len, id_bytes;

  __device__ u32 group(u32 i) const {
    return id_bytes == 0 ? 0 : id_bytes == 1 ? ids[i] : id_bytes == 2 ? ((const u16*)ids)[i] : ((const u32*)ids)[i];
  }
};

constexpr u32 NO_GROUP = ~0u;
constexpr u32 TILE = THREADS * ITEMS;

__device__ inline u32 tile_row(u32 tile, int item) { return tile * TILE + item * THREADS + threadIdx.x; }

__device__ inline void load_groups(const Piece& piece, u32 tile, u32 (&groups)[ITEMS]) {
#pragma unroll
  for (int k = 0; k < ITEMS; k++) groups[k] = tile_row(tile, k) < piece.len ? piece.group(tile_row(tile, k)) : NO_GROUP;
}

// Adds one to each lane's counter and returns its old value. Lanes of one group share an atomic,
// or a group with most of the rows would queue them all at one address.
__device__ inline u32 warp_claim(u32* counters, u32 group) {
  u32 peers = __match_any_sync(FULL_WARP, group), leader = __ffs(peers) - 1, first = 0;
  if (lane_id() == leader && group != NO_GROUP) first = atomicAdd(counters + group, __popc(peers));
  return __shfl_sync(FULL_WARP, first, leader) + __popc(peers & ((1u << lane_id()) - 1));
}

__device__ inline void block_clear(u32* counters, u32 count) {
  for (u32 i = threadIdx.x; i < count; i += THREADS) counters[i] = 0;
  __syncthreads();
}

// `local` is the number of groups if their counters fit in shared memory, and otherwise 0.
extern "C" __global__ void __launch_bounds__(THREADS) count_groups(const Piece* pieces, u32 local, u32* counts) {
  extern __shared__ u32 shared[];
  Piece piece = pieces[blockIdx.y];
  block_clear(shared, local);
  for (u32 tile = blockIdx.x; tile * TILE < piece.len; tile += gridDim.x) {
    u32 groups[ITEMS];
    load_groups(piece, tile, groups);
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
      if (!local) warp_claim(counts, groups[k]);
      else if (groups[k] != NO_GROUP) atomicAdd(shared + groups[k], 1);
    }
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < local; i += THREADS)
    if (shared[i]) atomicAdd(counts + i, shared[i]);
}

// `cursors` holds each group's next place. Places from `split` on are in `rest`, beside their ids.
// With `local` as above, a block claims the places of all its rows of a group at once.
extern "C" __global__ void __launch_bounds__(THREADS)
    scatter_groups(const Piece* pieces, u32 local, u32* cursors, Row* rows, u32 split, Row* rest, u32* rest_ids) {
  extern __shared__ u32 shared[];
  Piece piece = pieces[blockIdx.y];
  if (blockIdx.x * TILE >= piece.len) return;
  u32 groups[ITEMS], places[ITEMS];
  load_groups(piece, blockIdx.x, groups);
  if (local) {
    block_clear(shared, local);
#pragma unroll
    for (int k = 0; k < ITEMS; k++)
      if (groups[k] != NO_GROUP) places[k] = atomicAdd(shared + groups[k], 1);
    __syncthreads();
    for (u32 i = threadIdx.x; i < local; i += THREADS)
      if (shared[i]) shared[i] = atomicAdd(cursors + i, shared[i]);
    __syncthreads();
  }
#pragma unroll
  for (int k = 0; k < ITEMS; k++) {
    if (!local) places[k] = warp_claim(cursors, groups[k]);
    else if (groups[k] != NO_GROUP) places[k] += shared[groups[k]];
  }
#pragma unroll
  for (int k = 0; k < ITEMS; k++) {
    if (groups[k] == NO_GROUP) continue;
    Row row = piece.rows[tile_row(blockIdx.x, k)];
    if (places[k] < split) rows[places[k]] = row;
    else rest[places[k] - split] = row, rest_ids[places[k] - split] = groups[k];
  }
}
