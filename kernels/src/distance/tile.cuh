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

#ifndef LIGHT_UNROLL
#define LIGHT_UNROLL 8
#endif
namespace tile {

// Starts to copy a slice to shared memory. Cards before Ampere copy through registers, at once.
__device__ __forceinline__ void block_fetch(void* to, const void* from) {
#pragma unroll
  for (u32 i = 0; i < DISTANCE_SLICE_BYTES * DISTANCE_TILE / 16; i += DISTANCE_THREADS) {
    uint4* target = (uint4*)to + i + threadIdx.x;
    const uint4* source = (const uint4*)from + i + threadIdx.x;
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(target)), "l"(source)
                 : "memory");
#else
    *target = *source;
#endif
  }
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
  constexpr int UNROLL = M::LIGHT ? LIGHT_UNROLL : 2;
  __shared__ alignas(16) Word stages[2][2][DEPTH][DISTANCE_TILE];
  const Shape shape = {float(a.dim), p};
  const u32 column = threadIdx.x % 16 * 4;
  auto fetch = [&](u32 slice) {
    tile::block_fetch(stages[slice % 2][0], a.at(first_row, slice * DEPTH));
    tile::block_fetch(stages[slice % 2][1], b.at(first_column, slice * DEPTH));
  };

#pragma unroll 1
  for (u32 pass = 0; pass < 8 / ROWS; pass++) {
    const u32 row = (pass * 16 + threadIdx.x / 16) * ROWS;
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
#pragma unroll
          for (int j = 0; j < 4; j++) {
            const auto right = M::right(b_run.words[j]);
#pragma unroll
            for (int i = 0; i < ROWS; i++) M::step(sums[i][4 * half + j], lefts[i], right, shape);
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
