// Raises each query's threshold to what its k-th best score allows, and drops the candidates below
// it. Defined by the host: TILE_MARGIN if tiles gave the scores, and otherwise DOT.
#include "bound.cuh"
#include "candidates.cuh"
#include "select.cuh"

// A block owns a slot, and leaves it alone if it has fewer than `fewest` candidates, which is k or more.
extern "C" __global__ void tighten(Candidates candidates, u32 k, u32 fewest, Bound bound, const float* biases) {
  __shared__ u32 kept;
  const u32 slot = blockIdx.x, count = candidates.counts[slot];
  if (count > candidates.capacity && threadIdx.x == 0) candidates.thresholds[slot] = NOT_A_NUMBER;
  if (count > candidates.capacity || count < fewest) return;

  Candidate* entries = candidates.of(slot);
  const float norm = candidates.norms[slot], before = candidates.thresholds[slot];
  if (threadIdx.x == 0) kept = 0;
  auto assured = [&](u32 i) {
    float score = entries[i].score;
    if (score == INFINITE) return ~ordered_key(-INFINITE);
#if DOT
    score = __fmaf_rd(-2 * norm, biases[entries[i].column], score);
#endif
    return ~ordered_key(score);
  };
  const float kth = from_ordered_key(~block_select<u32>(count, k, assured).key);
#ifdef TILE_MARGIN
  const double least = kth * TILE_MARGIN;
#else
  const double least = DOT ? kth : bound.floor(norm, bound.reach(norm, kth));
#endif
  const float threshold = fmaxf(before, __double2float_rd(least));

  // In place: a round writes only where it, or a round before it, has read.
  for (u32 start = 0; start < count; start += blockDim.x) {
    const u32 i = start + threadIdx.x;
    const Candidate entry = i < count ? entries[i] : Candidate{NOT_A_NUMBER};
    __syncthreads();
    if (entry.score >= threshold) entries[atomicAdd(&kept, 1)] = entry;
  }
  __syncthreads();
  if (threadIdx.x == 0) candidates.counts[slot] = kept, candidates.thresholds[slot] = threshold;
}
