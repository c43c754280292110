// Sums the listed rows into the histograms of their nodes, for the planes FIRST_PLANE to END_PLANE.
//
// A block owns one block of features (blockIdx.y) of an equal share of the list, which may span
// several nodes. It sums in shared memory, where only 32-bit atomics are fast, and moves a sum out
// to the 64-bit histogram before it can overflow.
//
// Feature f of every bin lives in bank f. A thread takes a whole row, and at step k lane l adds
// feature k ^ l, so that no two lanes ever meet in a bank, whatever the data.
#include "tree.cuh"

constexpr int CELLS = (END_PLANE - FIRST_PLANE) * PLANE;
// This many rows add less than 2^30 to a sum.
constexpr u32 WINDOW = 2048;

// Reorders a row's 32 bins so that byte k holds feature k ^ lane.
__device__ inline void rotate(u32 (&words)[8]) {
#pragma unroll
  for (int bit = 1; bit < 8; bit *= 2) {
    bool swap = lane_id() / 4 & bit;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (i & bit) continue;
      u32 a = words[i], b = words[i | bit];
      words[i] = swap ? b : a, words[i | bit] = swap ? a : b;
    }
  }
#pragma unroll
  for (int i = 0; i < 8; i++) words[i] = __byte_perm(words[i], 0, 0x3210 ^ 0x1111 * (lane_id() % 4));
}

// Moves out, from cell `first` on, the sums whose size is at least `least`.
__device__ inline void block_move_out(i32* cells, int first, i32 least, i64* histogram) {
  __syncthreads();
  for (int i = first + threadIdx.x; i < CELLS; i += THREADS) {
    i32 sum = cells[i];
    if (abs(sum) < least) continue;
    atomicAdd((u64*)histogram + FIRST_PLANE * PLANE + i, u64(i64(sum)));
    cells[i] = 0;
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    build_histograms(const uint4* __restrict__ bins, u64 rows, const Entry* __restrict__ entries, const Level* level,
                     const Pair* pairs, i64* histograms) {
  extern __shared__ i32 cells[];
  const u32 share = max(WINDOW, (level->listed + gridDim.x - 1) / gridDim.x);
  if (u64(blockIdx.x) * share >= level->listed) return;
  u32 start = blockIdx.x * share;
  const u32 stop = min(level->listed - start, share) + start;
  bins += 2 * blockIdx.y * rows;
  for (int i = threadIdx.x; i < CELLS; i += THREADS) cells[i] = 0;
  __syncthreads();

  u32 pair = partition_point(0u, (level->nodes + 1) / 2, [&](u32 i) { return pairs[i].end <= start; });
  for (; start < stop; pair++) {
    const u32 end = min(stop, pairs[pair].end);
    i64* histogram = histograms + (u64(2 * pair + pairs[pair].smaller) * gridDim.y + blockIdx.y) * PLANES * PLANE;
    for (; start < end; start = min(end, start + WINDOW)) {
      for (u32 i = start + threadIdx.x; i < min(end, start + WINDOW); i += THREADS) {
        const Entry entry = entries[i];
        const uint4 low = bins[2 * u64(entry.row)], high = bins[2 * u64(entry.row) + 1];
        u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        rotate(words);
#pragma unroll
        for (int k = 0; k < LANES; k++) {
          i32* cell = cells + (words[k / 4] >> k % 4 * 8 & 0xff) * LANES + (k ^ lane_id());
#pragma unroll
          for (int plane = FIRST_PLANE; plane < END_PLANE; plane++)
            atomicAdd(cell + (plane - FIRST_PLANE) * PLANE, plane ? entry.slopes[plane ? plane - 1 : 0] : 1);
        }
      }
      // Counts cannot overflow.
      if (end - start > WINDOW) block_move_out(cells, FIRST_PLANE ? 0 : PLANE, 1 << 30, histogram);
    }
    block_move_out(cells, 0, 1, histogram);
  }
}
