// The k-th smallest of a block's keys, by radix selection: the cost does not grow with k.
#pragma once
#include "common.cuh"

// Unsigned keys in the order of the numbers. -0 is 0.
__device__ inline u32 ordered_key(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0));
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
__device__ inline u64 ordered_key(double value) {
  const u64 bits = __double_as_longlong(__dadd_rn(value, 0));
  return bits >> 63 ? ~bits : bits | 1ull << 63;
}
__device__ inline float from_ordered_key(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }
__device__ inline double from_ordered_key(u64 key) { return __longlong_as_double(key >> 63 ? key ^ 1ull << 63 : ~key); }

template <class Key> struct Selected {
  Key key;
  // How many keys equal it, and how many of those are among the k smallest.
  u32 equal, wanted;
};

// Selects among key(0) to key(count - 1), for 1 <= k <= count. Each pass counts one byte of the keys
// that agree with the answer so far. The whole block must call it, and every thread holds the result.
template <class Key, class F> __device__ Selected<Key> block_select(u32 count, u32 k, F key) {
  __shared__ u32 bins[256], chosen[3];
  Selected<Key> selected = {0, count, k};
  Key known = 0;
#pragma unroll 1
  for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
    for (u32 bin = threadIdx.x; bin < 256; bin += blockDim.x) bins[bin] = 0;
    __syncthreads();
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
      const Key own = key(i);
      if ((own & known) == selected.key) atomicAdd(&bins[own >> shift & 255], 1);
    }
    __syncthreads();
    if (warp_id() == 0) {
      u32 sum = 0;
      for (u32 i = 0; i < 8; i++) sum += bins[8 * lane_id() + i];
      u32 before = warp_inclusive_sum(sum) - sum, bin = 8 * lane_id();
      if (before < selected.wanted && selected.wanted <= before + sum) {
        while (before + bins[bin] < selected.wanted) before += bins[bin++];
        chosen[0] = bin, chosen[1] = bins[bin], chosen[2] = selected.wanted - before;
      }
    }
    __syncthreads();
    selected = {selected.key | Key(chosen[0]) << shift, chosen[1], chosen[2]};
    known |= Key(255) << shift;
  }
  return selected;
}
