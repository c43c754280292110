// The local join of NN-Descent: a block owns a team, and compares every pair of its members.
//
// A warp owns 16 members against all. As in `product.cuh`, a thread holds the cells
//
//   sums[4 * j + 2 * r + c] = (row + 8 * r, column + 8 * j + c)      j < TEAM / 8, r < 2, c < 2
#include "points.cuh"
#include "shape.cuh"

constexpr u32 THREADS = 2 * TEAM;
// The chunks of each image that are in shared memory at a time, and each thread's share of them.
constexpr u32 SLICE = 8;
constexpr u32 LOADS = TEAM * SLICE / THREADS;
// Padded so that the 8 rows of a warp's read lie in different banks.
constexpr u32 SUMMARY_STRIDE = SUMMARY + 4;

// Chunks are swizzled by their row.
struct Tile {
  uint4 chunks[TEAM * SLICE];

  __device__ uint4& at(u32 row, u32 chunk) { return chunks[row * SLICE + (chunk ^ row % SLICE)]; }
};

__device__ inline u32 thread_row() { return warp_id() * 16 + lane_id() / 4; }
__device__ inline u32 thread_column() { return threadIdx.x % 4 * 2; }

#if HALF

struct Cells {
  float sums[TEAM / 2] = {};

  // Loads 16 x 16 halves as four 8 x 8 fragments: upper left, lower left, upper right, lower right.
  __device__ static uint4 warp_fragments(Tile& tile, u32 row, u32 chunk) {
    uint4 fragments;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments.x), "=r"(fragments.y), "=r"(fragments.z), "=r"(fragments.w)
                 : "r"((u32)__cvta_generic_to_shared(&tile.at(row + lane_id() % 16, chunk + lane_id() / 16)))
                 : "memory");
    return fragments;
  }

  __device__ static void warp_multiply(float* sums, uint4 a, u32 low, u32 high) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(low), "r"(high));
  }

  __device__ __forceinline__ void add(Tile& tile, u32 chunks, Shape) {
#pragma unroll
    for (u32 chunk = 0; chunk < SLICE; chunk += 2) {
      if (chunk >= chunks) break;
      const uint4 left = warp_fragments(tile, warp_id() * 16, chunk);
#pragma unroll
      for (u32 j = 0; j < TEAM / 16; j++) {
        const uint4 right = warp_fragments(tile, 16 * j, chunk);
        warp_multiply(sums + 8 * j, left, right.x, right.z);
        warp_multiply(sums + 8 * j + 4, left, right.y, right.w);
      }
    }
  }

  __device__ __forceinline__ float distance(u32 cell, float norms, Shape) const {
    return DOT ? -sums[cell] : fmaf(-2, sums[cell], norms);
  }
};

#else

struct Cells {
  static constexpr u32 WORDS = 16 / sizeof(WORD);
  union Chunk {
    uint4 whole;
    WORD words[WORDS];
  };
  WORD sums[TEAM / 2][METRIC::SUMS] = {};

  __device__ __forceinline__ void add(Tile& tile, u32 chunks, Shape shape) {
#pragma unroll 1
    for (u32 chunk = 0; chunk < min(chunks, SLICE); chunk++) {
      const Chunk left[2] = {{tile.at(thread_row(), chunk)}, {tile.at(thread_row() + 8, chunk)}};
#pragma unroll
      for (u32 i = 0; i < TEAM / 4; i++) {
        const Chunk right = {tile.at(thread_column() + i / 2 * 8 + i % 2, chunk)};
#pragma unroll
        for (u32 k = 0; k < WORDS; k++) {
#pragma unroll
          for (u32 r = 0; r < 2; r++) {
            METRIC::step(sums[i / 2 * 4 + 2 * r + i % 2], METRIC::left(left[r].words[k]), METRIC::right(right.words[k]), shape);
          }
        }
      }
    }
  }

  __device__ __forceinline__ float distance(u32 cell, float, Shape shape) const {
    return IS_PRODUCT ? sums[cell][0] : METRIC::finish(sums[cell], shape);
  }
};

#endif

// For a pair that the fast form cannot resolve.
__device__ __noinline__ float exact_distance(const ELEMENT* a, const ELEMENT* b, u32 dim, double p) {
  return pair_distance<METRIC, 1>(a, b, dim, p);
}

// A member, as the others see it. An absent one has no bits, so every summary seems to hold it.
struct alignas(16) Column {
  u32 point, word, bits;
  float norm;
};

// With `seeds`, team i is its i-th run, and every pair is proposed. Otherwise it is that of the turn's i-th
// point, and a thread proposes just the best that each of its rows lacks, which bounds the atomic operations.
extern "C" __global__ __launch_bounds__(THREADS) void join(State state, Points points, const u32* seeds, u32 turn) {
  __shared__ Tile tile;
  __shared__ Column columns[TEAM];
  __shared__ uint4 summaries[TEAM * SUMMARY_STRIDE / 4];
  if (threadIdx.x < TEAM) {
    const u64 place = u64(blockIdx.x) * TEAM + threadIdx.x;
    const u32 caller = blockIdx.x * TURNS + turn;
    const u32 point = !seeds ? state.take_member(caller, threadIdx.x) : place < state.points ? seeds[place] : ABSENT;
    const u32 own = hash(point, state.salt);
    columns[threadIdx.x] = {point, probe_word(own), point == ABSENT ? 0 : probe_bits(own)};
  }
  __syncthreads();

  const u32 own_chunk = threadIdx.x % SLICE, own_row = threadIdx.x / SLICE;
  uint4 next[LOADS];
  auto fetch = [&](u32 first) {
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
      const u32 point = columns[own_row + i * (THREADS / SLICE)].point;
      const bool is_there = point != ABSENT && first + own_chunk < points.chunks;
      next[i] = is_there ? __ldg(points.images + u64(point) * points.chunks + first + own_chunk) : uint4{};
    }
  };
  fetch(0);
#pragma unroll
  for (u32 i = threadIdx.x; i < TEAM * SUMMARY / 4; i += THREADS) {
    const u32 row = i / (SUMMARY / 4), part = i % (SUMMARY / 4), point = columns[row].point;
    const uint4 nothing_passes = {0xff800000};
    const uint4 words = point == ABSENT ? nothing_passes : __ldg((const uint4*)state.summaries + u64(point) * (SUMMARY / 4) + part);
    summaries[row * (SUMMARY_STRIDE / 4) + part] = words;
    if (part == 0) columns[row].norm = __uint_as_float(words.y);
  }

  const Shape shape = {float(points.dim), float(points.p)};
  Cells cells;
#pragma unroll 1
  for (u32 first = 0; first < points.chunks; first += SLICE) {
    if (first > 0) __syncthreads();
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) tile.at(own_row + i * (THREADS / SLICE), own_chunk) = next[i];
    __syncthreads();
    if (first + SLICE < points.chunks) fetch(first + SLICE);
    cells.add(tile, points.chunks - first, shape);
  }

#pragma unroll
  for (u32 r = 0; r < 2; r++) {
    const Column own = columns[thread_row() + 8 * r];
    const u32* summary = (const u32*)summaries + (thread_row() + 8 * r) * SUMMARY_STRIDE;
    float best = __uint_as_float(summary[0]);
    u32 chosen = ABSENT;
#pragma unroll
    for (u32 i = 0; i < TEAM / 4; i++) {
      const Column other = columns[thread_column() + i / 2 * 8 + i % 2];
      const bool is_new = (summary[other.word] & other.bits) != other.bits;
      float distance = cells.distance(i / 2 * 4 + 2 * r + i % 2, own.norm + other.norm, shape);
      if (!IS_PRODUCT) {
        if (isnan(distance) && is_new && own.point != ABSENT) {
          distance = exact_distance(points.row(own.point), points.row(other.point), points.dim, points.p);
        }
        distance = fminf(distance, 3e38f);
      }
      if (!(is_new && distance < best)) continue;
      if (seeds) state.propose(own.point, other.point, distance);
      else best = distance, chosen = other.point;
    }
    if (chosen != ABSENT) state.propose(own.point, chosen, best);
  }
}
