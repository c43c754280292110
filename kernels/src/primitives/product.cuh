// The product A·Bᵀ of two half-precision matrices on tensor cores, handed to an epilogue tile by tile
// in registers. `product.rs` describes the operands' layout and defines the constants used here.
//
// One block owns a strip at a time: TILE_ROWS rows of A against a run of tiles of TILE_COLUMNS rows
// of B. Each of its 8 multiplying warps owns 16 rows of the tile, and a thread holds
//
//   sums[4 * j + 2 * r + c] = A[row + 8 * r] · B[column + 8 * j + c]      j < 32, r < 2, c < 2
//
// An epilogue is a struct with these members. All but `strip` are called by whole warps, and none
// may use __syncthreads.
//
//   Strip strip(u32 index) const            where strip `index` lies
//   void begin(u32 row)                     the thread's rows are now `row` and `row + 8`
//   void load(u32 column)                   loads issued here overlap the tile's multiplication
//   void tile(u32 column, float (&sums)[128])
//   void end()                              the strip is finished
//
// If GATHER is defined, a strip's rows are gathered from anywhere in A, and there is one more member:
//
//   u32 source(u32 row) const               the row of A to take, or NO_ROW to leave the sums undefined
#pragma once
#include "common.cuh"

#if ALLOW_WGMMA && __CUDA_ARCH__ == 900
#define WGMMA 1
constexpr u32 PRODUCT_THREADS = WGMMA_THREADS;
#else
#define WGMMA 0
constexpr u32 PRODUCT_THREADS = MMA_THREADS;
#endif

constexpr u32 NO_ROW = ~0u;

// A matrix of halves. `rows` counts the padding.
struct Halves {
  u16* data;
  u64 rows;

  // Elements `element` up to the next multiple of 8 are adjacent.
  __device__ u16* at(u64 row, u32 element) const {
    return slice(row, element / SLICE) + ((element % SLICE) ^ (row % 8 * 8));
  }
  __device__ u16* slice(u64 row, u32 index) const {
    return data + (index * rows + row) * SLICE;
  }
};

// `first_row` and `first_column` are multiples of 8.
struct Strip {
  u32 first_row, first_column, tiles;
};

// Covers every row and the column tiles [first_tile, end_tile). Strips that run at the same time
// share their columns, so B comes from memory once and from the cache after that.
struct StripGrid {
  u32 row_tiles, first_tile, end_tile, strip_tiles;

  __device__ u32 count() const {
    return row_tiles * ((end_tile - first_tile + strip_tiles - 1) / strip_tiles);
  }
  __device__ Strip strip(u32 index) const {
    u32 tile = first_tile + index / row_tiles * strip_tiles;
    return {index % row_tiles * TILE_ROWS, tile * TILE_COLUMNS, min(strip_tiles, end_tile - tile)};
  }
};

// Rounds to nearest; `low` goes to the lower address.
__device__ inline u32 to_half_pair(float low, float high) {
  u32 pair;
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

__device__ inline float2 from_half_pair(u32 pair) {
  float2 values;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

namespace product {

constexpr u32 ROW_BYTES = 2 * SLICE;
constexpr u32 A_BYTES = TILE_ROWS * ROW_BYTES;
constexpr u32 B_BYTES = TILE_COLUMNS * ROW_BYTES;
constexpr u32 STAGE_BYTES = A_BYTES + B_BYTES;

extern __shared__ uint4 stages[];

// Where a multiplying thread's first sum lies in the tile.
__device__ inline u32 thread_row() { return warp_id() * 16 + lane_id() / 4; }
__device__ inline u32 thread_column() { return threadIdx.x % 4 * 2; }

#if WGMMA

// A position in the ring of stages. Each stage has a `filled` barrier, which the copy engine
// completes, and a `drained` barrier, on which every multiplying warp arrives.
struct Ring {
  u32 base, stage, parity;

  __device__ u32 tile() const { return base + stage * STAGE_BYTES; }
  __device__ u32 filled() const { return base + STAGES * STAGE_BYTES + stage * 16; }
  __device__ u32 drained() const { return filled() + 8; }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

__device__ inline void wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

__device__ inline void warp_arrive(u32 barrier) {
  if (lane_id() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void bulk_copy(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// Describes rows of 128 swizzled bytes, in groups of 8 that lie 1,024 bytes apart.
__device__ inline u64 descriptor(u32 address) {
  return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)

// Starts sums = A·Bᵀ (+ sums) on 64 x 16 and 256 x 16 halves of shared memory.
__device__ __forceinline__ void warpgroup_multiply(float (&sums)[128], u32 a, u32 b, bool add) {
  asm volatile(
      "{.reg .pred add; setp.ne.b32 add, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
      "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"
      "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
      "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"
      "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
      "}, %128, %129, add, 1, 1, 0, 0;}"
      : SUMS_64(0), SUMS_64(64)
      : "l"(descriptor(a)), "l"(descriptor(b)), "r"((int)add));
}

#ifdef GATHER

constexpr u32 COPY_THREADS = 128, FILL_ARRIVALS = 1 + COPY_THREADS;

// Eight threads share a row of A. The first thread also asks the copy engine for B.
template <class Epilogue>
__device__ __forceinline__ void thread_copy(Ring ring, Halves a, Halves b, u32 slices, u32 strips,
                                            const Epilogue& epilogue) {
  const u32 thread = threadIdx.x % COPY_THREADS, row = thread / 8, piece = thread % 8;
  const u32 place = row * ROW_BYTES + (piece ^ row % 8) * 16;
  for (u32 index = blockIdx.x; index < strips; index += gridDim.x) {
    const Strip strip = epilogue.strip(index);
    u32 sources[TILE_ROWS / 16];
#pragma unroll
    for (u32 i = 0; i < TILE_ROWS / 16; i++) sources[i] = epilogue.source(strip.first_row + row + 16 * i);
    for (u32 tile = 0; tile < strip.tiles; tile++) {
#pragma unroll 1
      for (u32 slice = 0; slice < slices; slice++, ring.advance()) {
        wait(ring.drained(), ring.parity ^ 1);
        if (thread == 0) {
          expect_bytes(ring.filled(), B_BYTES);
          bulk_copy(ring.tile() + A_BYTES, b.slice(strip.first_column + tile * TILE_COLUMNS, slice), B_BYTES,
                    ring.filled());
        }
#pragma unroll
        for (u32 i = 0; i < TILE_ROWS / 16; i++) {
          if (sources[i] == NO_ROW) continue;
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(ring.tile() + place + 16 * i * ROW_BYTES),
                       "l"(a.slice(0, slice) + u64(sources[i]) * SLICE + (piece ^ sources[i] % 8) * 8)
                       : "memory");
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.filled()) : "memory");
      }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

#else

constexpr u32 COPY_THREADS = 1, FILL_ARRIVALS = 1;

template <class Epilogue>
__device__ __forceinline__ void thread_copy(Ring ring, Halves a, Halves b, u32 slices, u32 strips,
                                            const Epilogue& epilogue) {
  for (u32 index = blockIdx.x; index < strips; index += gridDim.x) {
    const Strip strip = epilogue.strip(index);
    for (u32 tile = 0; tile < strip.tiles; tile++) {
      for (u32 slice = 0; slice < slices; slice++, ring.advance()) {
        wait(ring.drained(), ring.parity ^ 1);
        expect_bytes(ring.filled(), STAGE_BYTES);
        bulk_copy(ring.tile(), a.slice(strip.first_row, slice), A_BYTES, ring.filled());
        bulk_copy(ring.tile() + A_BYTES, b.slice(strip.first_column + tile * TILE_COLUMNS, slice), B_BYTES,
                  ring.filled());
      }
    }
  }
}

#endif

template <class Epilogue>
__device__ __forceinline__ void warpgroup_strips(Ring ring, u32 slices, u32 strips, Epilogue& epilogue) {
  // The shuffle tells the compiler that the descriptors can live in uniform registers.
  const u32 own_rows = __shfl_sync(FULL_WARP, threadIdx.x / 128, 0) * (A_BYTES / 2);
  float sums[128];
  for (u32 index = blockIdx.x; index < strips; index += gridDim.x) {
    const Strip strip = epilogue.strip(index);
    epilogue.begin(strip.first_row + thread_row());
    for (u32 tile = 0; tile < strip.tiles; tile++) {
      const u32 column = strip.first_column + tile * TILE_COLUMNS + thread_column();
      epilogue.load(column);
      __syncwarp();
      u32 previous = 0;
#pragma unroll 1
      for (u32 slice = 0; slice < slices; slice++, ring.advance()) {
        wait(ring.filled(), ring.parity);
#ifdef GATHER
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (u32 offset = 0; offset < ROW_BYTES; offset += 32) {
          warpgroup_multiply(sums, ring.tile() + own_rows + offset, ring.tile() + A_BYTES + offset, slice | offset);
        }
        // One slice stays in flight while the one before it is handed back.
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (slice > 0) warp_arrive(previous);
        previous = ring.drained();
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS_64(0), SUMS_64(64) : : "memory");
      warp_arrive(previous);
      epilogue.tile(column, sums);
    }
    epilogue.end();
  }
}

// Two warpgroups multiply; a third, which gives them its registers, feeds the ring.
template <class Epilogue>
__device__ __forceinline__ void block_strips(Halves a, Halves b, u32 slices, u32 strips,
                                             Epilogue& epilogue) {
  // The swizzle is a function of the address, and repeats every 1,024 bytes.
  const Ring ring = {((u32)__cvta_generic_to_shared(stages) + 1023) & ~1023u, 0, 0};
  if (threadIdx.x < STAGES) {
    const Ring own = {ring.base, threadIdx.x, 0};
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %2; mbarrier.init.shared::cta.b64 [%1], 8;"
                 "fence.proxy.async.shared::cta;" ::"r"(own.filled()), "r"(own.drained()), "n"(FILL_ARRIVALS)
                 : "memory");
  }
  __syncthreads();
  if (threadIdx.x >= 256) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x < 256 + COPY_THREADS) thread_copy(ring, a, b, slices, strips, epilogue);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    warpgroup_strips(ring, slices, strips, epilogue);
  }
}

#else

constexpr u32 A_LOADS = A_BYTES / 16 / PRODUCT_THREADS;
constexpr u32 LOADS = STAGE_BYTES / 16 / PRODUCT_THREADS;

// Loads 16 x 16 halves as four 8 x 8 fragments: upper left, lower left, upper right, lower right.
__device__ inline uint4 warp_fragments(u32 row, u32 step) {
  const u32 lane = lane_id();
  const uint4* from = stages + (row + lane % 16) * 8 + ((2 * step + lane / 16) ^ lane % 8);
  uint4 fragments;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments.x), "=r"(fragments.y), "=r"(fragments.z), "=r"(fragments.w)
               : "r"((u32)__cvta_generic_to_shared(from))
               : "memory");
  return fragments;
}

// The one shape that every card from compute capability 7.5 has.
__device__ inline void warp_multiply(float* sums, u32 upper, u32 lower, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(upper), "r"(lower), "r"(b));
}

// The row of the tile that a thread's load number `i` of A belongs to.
__device__ inline u32 loaded_row(u32 i) { return (i * PRODUCT_THREADS + threadIdx.x) / 8; }

__device__ __forceinline__ void block_fetch(uint4 (&next)[LOADS], Halves a, const u32 (&sources)[A_LOADS], u32 slice,
                                            const u16* b) {
#pragma unroll
  for (u32 i = 0; i < A_LOADS; i++) {
    const u32 element = slice * SLICE + (threadIdx.x ^ loaded_row(i)) % 8 * 8;
    next[i] = sources[i] == NO_ROW ? uint4{} : *(const uint4*)a.at(sources[i], element);
  }
#pragma unroll
  for (u32 i = A_LOADS; i < LOADS; i++) next[i] = ((const uint4*)b)[(i - A_LOADS) * PRODUCT_THREADS + threadIdx.x];
}

// One stage, which fits any card's shared memory; the next slice waits in registers.
template <class Epilogue>
__device__ __forceinline__ void block_strips(Halves a, Halves b, u32 slices, u32 strips,
                                             Epilogue& epilogue) {
  for (u32 index = blockIdx.x; index < strips; index += gridDim.x) {
    const Strip strip = epilogue.strip(index);
    epilogue.begin(strip.first_row + thread_row());
    u32 sources[A_LOADS];
#pragma unroll
    for (u32 i = 0; i < A_LOADS; i++) {
      sources[i] = strip.first_row + loaded_row(i);
#ifdef GATHER
      sources[i] = epilogue.source(sources[i]);
#endif
    }
    for (u32 tile = 0; tile < strip.tiles; tile++) {
      const u32 column = strip.first_column + tile * TILE_COLUMNS;
      float sums[128] = {};
      uint4 next[LOADS];
      block_fetch(next, a, sources, 0, b.slice(column, 0));
#pragma unroll 1
      for (u32 slice = 1; slice <= slices; slice++) {
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < LOADS; i++) stages[i * PRODUCT_THREADS + threadIdx.x] = next[i];
        __syncthreads();
        if (slice < slices) block_fetch(next, a, sources, slice, b.slice(column, slice));
#pragma unroll
        for (u32 step = 0; step < SLICE / 16; step++) {
          const uint4 left = warp_fragments(warp_id() * 16, step);
#pragma unroll
          for (u32 j = 0; j < TILE_COLUMNS / 16; j++) {
            const uint4 right = warp_fragments(TILE_ROWS + 16 * j, step);
            warp_multiply(sums + 8 * j, left.x, left.y, right.x);
            warp_multiply(sums + 8 * j + 4, left.x, left.y, right.y);
            warp_multiply(sums + 8 * j, left.z, left.w, right.z);
            warp_multiply(sums + 8 * j + 4, left.z, left.w, right.w);
          }
        }
      }
      epilogue.load(column + thread_column());
      epilogue.tile(column + thread_column(), sums);
    }
    epilogue.end();
  }
}

#endif

}  // namespace product

// The whole body of a kernel declared `__launch_bounds__(PRODUCT_THREADS, 1)`: multiplies `slices`
// slices of `a` and `b` over the strips [0, strips).
template <class Epilogue>
__device__ __forceinline__ void grid_product(Halves a, Halves b, u32 slices, u32 strips,
                                             Epilogue& epilogue) {
  product::block_strips(a, b, slices, strips, epilogue);
}
