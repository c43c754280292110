// A tile of the distance matrix under any metric, in its fast form (see `metrics.cuh`).
//
// An operand is stored in groups of DISTANCE_TILE rows, and each group word by word: the rows' k-th
// words are adjacent. A slice of a group is then one block of memory, already in the order in which
// threads read it from shared memory.
#pragma once
#include "metrics.cuh"

// `gpu/tile.rs` defines DISTANCE_TILE, DISTANCE_THREADS and DISTANCE_SLICE_BYTES.
static_assert(DISTANCE_TILE == 128 && DISTANCE_THREADS == 256, "16 x 16 threads cover 8 x 8 cells each");

// `words` counts the padding, which is zeros.
template <class Word> struct TileOperand {
  Word* data;
  u32 dim, words;

  __device__ Word* at(u64 row, u32 k) const {
    return data + (row / DISTANCE_TILE * words + k) * DISTANCE_TILE + row % DISTANCE_TILE;
  }
};

namespace tile {

// Starts to copy a slice to shared memory. `share` is the thread's first piece of the group. Cards
// before Ampere copy through registers, at once.
__device__ __forceinline__ void block_fetch(void* to, const uint4* share, u32 slice) {
  static_assert(DISTANCE_SLICE_BYTES * DISTANCE_TILE == 2 * 16 * DISTANCE_THREADS, "two pieces for each thread");
  uint4* target = (uint4*)to + threadIdx.x;
  const uint4* source = share + u64(slice) * (2 * DISTANCE_THREADS);
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.cg.shared.global [%0 + %2], [%1 + %2], 16;"
               :
               : "r"((u32)__cvta_generic_to_shared(target)), "l"(source), "n"(16 * DISTANCE_THREADS)
               : "memory");
#else
  target[0] = source[0], target[DISTANCE_THREADS] = source[DISTANCE_THREADS];
#endif
}

__device__ __forceinline__ void block_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// Adjacent words, which the compiler loads 16 bytes at a time.
template <class Word, int N> struct alignas(16) Run {
  Word words[N];
};

// A double that a float cannot hold is left to the exact formula.
template <class R> __device__ float narrow(R distance) {
  if constexpr (sizeof(R) == 8) return isinf(distance) ? distance : zero_or_in_float_range(distance);
  else return distance;
}

}  // namespace tile

// One block of DISTANCE_THREADS threads computes the rows of `a` from `first_row` against the rows of
// `b` from `first_column`, both multiples of DISTANCE_TILE. Each thread calls
//
//   epilogue(u32 row, u32 column, const float (&distances)[4])
//
// for runs of four columns, those of the padding too. The warp is converged at each call.
//
// A thread keeps 64 registers of sums. For most metrics that is 8 x 8 cells, so four loads from
// shared memory feed 64 steps; wider sums take the tile in two or four passes of fewer rows.
template <class M, class Word, class Epilogue>
__device__ __forceinline__ void distance_tile(TileOperand<Word> a, TileOperand<Word> b, u32 first_row,
                                              u32 first_column, float p, Epilogue&& epilogue) {
  constexpr int DEPTH = DISTANCE_SLICE_BYTES / sizeof(Word);
  constexpr int ROWS = 32 / (M::SUMS * sizeof(Word));
  constexpr int UNROLL = M::LIGHT ? DEPTH : 2;
  __shared__ alignas(16) Word stages[2][2][DEPTH][DISTANCE_TILE];
  const Shape shape = {float(a.dim), p};
  // A warp covers 4 x 8 threads, so that each of its loads reads at most 128 distinct bytes.
  const u32 column = (threadIdx.x % 8 + warp_id() % 2 * 8) * 4, band = lane_id() / 8 + warp_id() / 2 * 4;
  const uint4* a_share = (const uint4*)a.at(first_row, 0) + threadIdx.x;
  const uint4* b_share = (const uint4*)b.at(first_column, 0) + threadIdx.x;
  auto fetch = [&](u32 slice) {
    tile::block_fetch(stages[slice % 2][0], a_share, slice);
    tile::block_fetch(stages[slice % 2][1], b_share, slice);
  };

#pragma unroll 1
  for (u32 pass = 0; pass < 8 / ROWS; pass++) {
    const u32 row = (pass * 16 + band) * ROWS;
    __syncthreads();
    fetch(0);
    Word sums[ROWS][8][M::SUMS] = {};
#pragma unroll 1
    for (u32 slice = 0; slice < a.words / DEPTH; slice++) {
      tile::block_wait();
      if (slice + 1 < a.words / DEPTH) fetch(slice + 1);
#pragma unroll UNROLL
      for (int k = 0; k < DEPTH; k++) {
        const auto a_run = *(const tile::Run<Word, ROWS>*)&stages[slice % 2][0][k][row];
        decltype(M::left(Word())) lefts[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) lefts[i] = M::left(a_run.words[i]);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const auto b_run = *(const tile::Run<Word, 4>*)&stages[slice % 2][1][k][column + 64 * half];
          decltype(M::right(Word())) rights[4];
#pragma unroll
          for (int j = 0; j < 4; j++) rights[j] = M::right(b_run.words[j]);
#pragma unroll
          for (int i = 0; i < ROWS; i++) {
#pragma unroll
            for (int j = 0; j < 4; j++) M::step(sums[i][4 * half + j], lefts[i], rights[j], shape);
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float distances[4];
#pragma unroll
        for (int j = 0; j < 4; j++) distances[j] = tile::narrow(M::finish(sums[i][4 * half + j], shape));
        epilogue(first_row + row + i, first_column + column + 64 * half, distances);
      }
    }
  }
}
