// Finds candidates on tensor cores, without ever writing the product. Defined by the host: DOT.
#include "candidates.cuh"
#include "product.cuh"

// A thread queues its candidates in local memory, and sends them on in runs: every atomic addition
// stalls the warpgroup, and so the tensor cores, for a round trip to the cache.
constexpr u32 QUEUE = 32;
// Scores are tested this many at a time.
constexpr u32 RUN = 8;

struct Filter {
  StripGrid grid;
  const float* biases;
  Candidates candidates;
  Candidate* queues;
  u32 slot, queued[2];
  float threshold[2], weight[2];
  float2 bias[32];

  __device__ Strip strip(u32 index) const { return grid.strip(index); }

  __device__ __forceinline__ void begin(u32 row) {
    slot = row;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      queued[r] = 0;
      threshold[r] = candidates.thresholds[slot + 8 * r];
      weight[r] = DOT ? candidates.norms[slot + 8 * r] : 1;
    }
  }

  __device__ __forceinline__ void load(u32 column) {
#pragma unroll
    for (int j = 0; j < 32; j++) bias[j] = *(const float2*)(biases + column + 8 * j);
  }

  // Nearly all tiles hold no candidate for a thread, which costs it an addition and a maximum a score.
  __device__ __forceinline__ void tile(u32 column, float (&sums)[128]) {
    constexpr int RUNS = 64 / RUN;
    // In place, as there are no registers for a copy.
#pragma unroll
    for (int i = 0; i < 128; i++) sums[i] = fmaf(DOT ? weight[i / 2 % 2] : 1, i % 2 ? bias[i / 4].y : bias[i / 4].x, sums[i]);
    auto score = [&](int r, int i) { return sums[i / 2 * 4 + 2 * r + i % 2]; };
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float best[RUNS], overall = NOT_A_NUMBER;
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        best[run] = score(r, run * RUN);
#pragma unroll
        for (int i = 1; i < RUN; i++) best[run] = fmaxf(best[run], score(r, run * RUN + i));
        overall = run ? fmaxf(overall, best[run]) : best[run];
      }
      if (!(overall >= threshold[r])) continue;
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        if (!(best[run] >= threshold[r])) continue;
#pragma unroll
        for (int i = run * RUN; i < (run + 1) * RUN; i++) {
          if (score(r, i) >= threshold[r]) queues[r * QUEUE + queued[r]++] = {score(r, i), column + i / 2 * 8 + i % 2};
        }
        if (queued[r] > QUEUE - RUN) flush(r, reserve(r));
      }
    }
  }

  __device__ __forceinline__ void end() {
    const u32 first[2] = {reserve(0), reserve(1)};
    flush(0, first[0]), flush(1, first[1]);
  }

  __device__ __forceinline__ u32 reserve(int r) {
    return queued[r] ? atomicAdd(candidates.counts + slot + 8 * r, queued[r]) : 0;
  }

  __device__ __forceinline__ void flush(int r, u32 first) {
    if (first + queued[r] > candidates.capacity) {
      threshold[r] = NOT_A_NUMBER;
    } else {
#pragma unroll 1
      for (u32 i = 0; i < queued[r]; i++) candidates.of(slot + 8 * r)[first + i] = queues[r * QUEUE + i];
    }
    queued[r] = 0;
  }
};

extern "C" __global__ __launch_bounds__(PRODUCT_THREADS, 1) void scan(Halves queries, Halves rows, u32 slices,
                                                                      StripGrid grid, const float* biases,
                                                                      Candidates candidates) {
  Candidate queues[2 * QUEUE];
  Filter filter = {grid, biases, candidates, queues};
  grid_product(queries, rows, slices, grid.count(), filter);
}
