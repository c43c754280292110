// Types and warp helpers for every kernel. NVRTC has no standard headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

constexpr int WARP = 32;
constexpr u32 FULL_WARP = 0xffffffffu;

__device__ inline int lane_id() { return threadIdx.x % WARP; }
__device__ inline int warp_id() { return threadIdx.x / WARP; }
__device__ inline u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline u64 grid_threads() { return u64(gridDim.x) * blockDim.x; }

// Every lane holds the sum, added in a fixed order.
template <class T> __device__ T warp_sum(T value) {
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) value += __shfl_xor_sync(FULL_WARP, value, step);
  return value;
}

// Each lane holds the sum up to and including its own value.
template <class T> __device__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    T other = __shfl_up_sync(FULL_WARP, value, step);
    if (lane_id() >= step) value += other;
  }
  return value;
}

// Each thread holds the sum of the threads before it, and all hold the block's `total`.
// The whole block must call it.
template <class T> __device__ T block_exclusive_sum(T value, T& total) {
  __shared__ T warp_totals[WARP];
  T inclusive = warp_inclusive_sum(value);
  if (lane_id() == WARP - 1) warp_totals[warp_id()] = inclusive;
  __syncthreads();
  T own = lane_id() < blockDim.x / WARP ? warp_totals[lane_id()] : T(0);
  __syncthreads();
  T through = warp_inclusive_sum(own);
  total = __shfl_sync(FULL_WARP, through, WARP - 1);
  return __shfl_sync(FULL_WARP, through - own, warp_id()) + inclusive - value;
}

// The first index in [low, high) at which `before` is false. It must be true, then false.
template <class I, class F> __device__ I partition_point(I low, I high, F before) {
  while (low < high) {
    I middle = low + (high - low) / 2;
    if (before(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}
