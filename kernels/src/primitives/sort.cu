// A merge sort of each segment of an array. Its time does not depend on the keys' distribution.
//
// A thread sorts ITEMS rows in registers. A warp or a block merges its threads' rows in shared
// memory; ITEMS is odd, so that their strided accesses fall in different banks. Segments longer
// than a block's tile are then merged in passes over device memory.
#include "rows.cuh"

constexpr u32 TILE = THREADS * ITEMS;

// One block's share of a long segment.
struct Tile {
  u32 start, len;  // of the segment
  u32 offset;      // of this tile within it
  u32 passes;      // that the segment needs
};

// Pads short runs. It can only tie with a row that equals it in every bit.
__device__ inline Row last_row() {
  Row row;
#pragma unroll
  for (int i = 0; i < KEY_WORDS; i++) row.key.word[i] = ~0ull;
#if PAYLOAD_WORDS
  row.payload = ~0ull;
#endif
  return row;
}

__device__ inline Row row_or_last(const Row* rows, u32 index, u32 end) {
  return index < end ? rows[index] : last_row();
}

// Batcher's network. Every condition folds to a constant, so the rows stay in registers.
__device__ inline void thread_sort(Row (&items)[ITEMS]) {
  static_assert(ITEMS <= 16);
#pragma unroll
  for (int stage = 0; stage < 4; stage++)
#pragma unroll
    for (int step = 3; step >= 0; step--)
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        const int p = 1 << stage, k = 1 << step, j = i + k < ITEMS ? i + k : i;
        if (k > p || j == i || i < k % p || (i - k % p) / k % 2 || i / (2 * p) != j / (2 * p)) continue;
        Row a = items[i], b = items[j];
        bool swap = b < a;
        items[i] = swap ? b : a, items[j] = swap ? a : b;
      }
}

// How many of the first `count` merged rows come from `a`.
__device__ inline u32 merge_path(const Row* a, u32 a_len, const Row* b, u32 b_len, u32 count) {
  return partition_point(count > b_len ? count - b_len : 0, min(count, a_len),
                         [&](u32 i) { return !(b[count - 1 - i] < a[i]); });
}

// The ITEMS rows from `skip` on, of the merge of rows[start, middle) and rows[middle, end).
__device__ inline void thread_merge(const Row* rows, u32 start, u32 middle, u32 end, u32 skip, Row (&items)[ITEMS]) {
  u32 taken = merge_path(rows + start, middle - start, rows + middle, end - middle, skip);
  u32 i = start + taken, j = middle + skip - taken;
  Row a = row_or_last(rows, i, middle), b = row_or_last(rows, j, end);
#pragma unroll
  for (int k = 0; k < ITEMS; k++) {
    bool from_b = b < a;
    items[k] = from_b ? b : a;
    i += !from_b, j += from_b;
    Row next = row_or_last(rows, from_b ? j : i, from_b ? end : middle);
    a = from_b ? a : next, b = from_b ? next : b;
  }
}

template <int TEAM> __device__ inline void team_sync() {
  if (TEAM == WARP) __syncwarp();
  else __syncthreads();
}

// Replaces the shared rows by each thread's own, once everyone has read them.
template <int TEAM> __device__ inline void team_publish(Row* shared, u32 first, u32 len, const Row (&items)[ITEMS]) {
  team_sync<TEAM>();
  if (first < len) {
#pragma unroll
    for (int k = 0; k < ITEMS; k++) shared[first + k] = items[k];
  }
  team_sync<TEAM>();
}

// All loads are issued before the first store, to hide their latency.
template <int TEAM, class Read> __device__ inline void team_load(Row* shared, u32 member, u32 len, Read read) {
  Row items[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; k++) items[k] = member + k * TEAM < len ? read(member + k * TEAM) : last_row();
#pragma unroll
  for (int k = 0; k < ITEMS; k++) shared[member + k * TEAM] = items[k];
  team_sync<TEAM>();
}

template <int TEAM> __device__ inline void team_store(const Row* shared, u32 member, u32 len, Row* to) {
#pragma unroll
  for (int k = 0; k < ITEMS; k++)
    if (member + k * TEAM < len) to[member + k * TEAM] = shared[member + k * TEAM];
}

// A warp or a block sorts up to TEAM * ITEMS rows.
template <int TEAM> __device__ inline void team_sort(const Row* from, Row* to, u32 len, Row* shared) {
  const u32 member = threadIdx.x % TEAM, first = member * ITEMS;
  team_load<TEAM>(shared, member, len, [&](u32 i) { return from[i]; });
  Row items[ITEMS];
  if (first < len) {
#pragma unroll
    for (int k = 0; k < ITEMS; k++) items[k] = shared[first + k];
    thread_sort(items);
  }
  team_publish<TEAM>(shared, first, len, items);
  for (u32 threads = 1; threads * ITEMS < len; threads *= 2) {
    u32 start = (member & ~(2 * threads - 1)) * ITEMS, run = threads * ITEMS;
    if (first < len) thread_merge(shared, start, min(start + run, len), min(start + 2 * run, len), first - start, items);
    team_publish<TEAM>(shared, first, len, items);
  }
  team_store<TEAM>(shared, member, len, to);
}

// A thread owns a segment, if that has at most ITEMS rows.
extern "C" __global__ void sort_by_thread(Row* rows, const u32* offsets, u64 segments) {
  if (grid_thread() >= segments) return;
  u32 start = offsets[grid_thread()], len = offsets[grid_thread() + 1] - start;
  if (len < 2 || len > ITEMS) return;
  Row items[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; k++) items[k] = row_or_last(rows + start, k, len);
  thread_sort(items);
#pragma unroll
  for (int k = 0; k < ITEMS; k++)
    if (k < len) rows[start + k] = items[k];
}

// A warp owns a segment, if that is too long for a thread and fits.
extern "C" __global__ void __launch_bounds__(THREADS) sort_by_warp(Row* rows, const u32* offsets, u64 segments) {
  __shared__ Row shared[TILE];
  u64 segment = grid_thread() / WARP;
  if (segment >= segments) return;
  u32 start = offsets[segment], len = offsets[segment + 1] - start;
  if (len > ITEMS && len <= WARP * ITEMS)
    team_sort<WARP>(rows + start, rows + start, len, shared + warp_id() * WARP * ITEMS);
}

// A block owns a tile. Passes go back and forth, so it writes where the last will end in `rows`.
extern "C" __global__ void __launch_bounds__(THREADS) sort_tiles(Row* rows, Row* spare, const Tile* tiles) {
  __shared__ Row shared[TILE];
  Tile tile = tiles[blockIdx.x];
  u32 at = tile.start + tile.offset;
  team_sort<THREADS>(rows + at, (tile.passes % 2 ? spare : rows) + at, min(TILE, tile.len - tile.offset), shared);
}

// The two sorted runs whose merge holds a tile, in one pass.
struct Runs {
  const Row *a, *b;
  Row* merged;
  u32 a_len, b_len, skip;

  __device__ Runs(Row* rows, Row* spare, Tile tile, u32 pass) {
    u64 run = u64(TILE) << pass;
    u32 first = u64(tile.offset / TILE >> pass >> 1) * 2 * run;
    bool from_spare = (tile.passes - pass) % 2;
    a_len = min(run, u64(tile.len - first)), b_len = min(run, u64(tile.len - first - a_len));
    a = (from_spare ? spare : rows) + tile.start + first, b = a + a_len;
    merged = (from_spare ? rows : spare) + tile.start + first;
    skip = tile.offset - first;
  }
};

// A thread owns a tile, and finds where its rows start. This is too slow a chase for a whole block.
extern "C" __global__ void find_splits(Row* rows, Row* spare, const Tile* tiles, u64 count, u32 pass, u32* splits) {
  if (grid_thread() >= count) return;
  Runs runs(rows, spare, tiles[grid_thread()], pass);
  splits[grid_thread()] = merge_path(runs.a, runs.a_len, runs.b, runs.b_len, runs.skip);
}

// A block owns a tile of the output.
extern "C" __global__ void __launch_bounds__(THREADS)
    merge_tiles(Row* rows, Row* spare, const Tile* tiles, u32 pass, const u32* splits) {
  __shared__ Row shared[TILE];
  Runs runs(rows, spare, tiles[blockIdx.x], pass);
  u32 left = runs.a_len + runs.b_len - runs.skip, len = min(TILE, left), first = threadIdx.x * ITEMS;
  u32 a_start = splits[blockIdx.x], from_a = (left > TILE ? splits[blockIdx.x + 1] : runs.a_len) - a_start;
  const Row *a = runs.a + a_start, *b = runs.b + (runs.skip - a_start);
  team_load<THREADS>(shared, threadIdx.x, len, [&](u32 i) { return *(i < from_a ? a + i : b + (i - from_a)); });
  Row items[ITEMS];
  if (first < len) thread_merge(shared, 0, from_a, len, first, items);
  team_publish<THREADS>(shared, first, len, items);
  team_store<THREADS>(shared, threadIdx.x, len, runs.merged + runs.skip);
}
