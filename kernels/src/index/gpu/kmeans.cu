// The steps of k-means, on rows and centres that are operands of the tile product. `../kmeans.rs` has the
// rules. Defined by the host: STARVED, CROWDED, NUDGE, DRAWS.
#include "pair.cuh"
#include "product.cuh"

// Sums are integers in these units, so the order of adding cannot change them.
constexpr float UNITS = 4096;

// A strip is a tile of rows against all the centres. The lower centre wins a tie.
struct Nearest {
  const float *biases, *own_biases;
  u32* homes;
  float* squares;
  u32 rows, tiles, row, home[2];
  float best[2];
  float2 bias[32];

  __device__ Strip strip(u32 index) const { return {index * TILE_ROWS, 0, tiles}; }
  __device__ __forceinline__ void begin(u32 first) {
    row = first, home[0] = home[1] = 0, best[0] = best[1] = -INFINITE;
  }
  __device__ __forceinline__ void load(u32 column) {
#pragma unroll
    for (int j = 0; j < 32; j++) bias[j] = *(const float2*)(biases + column + 8 * j);
  }
  __device__ __forceinline__ void tile(u32 column, float (&sums)[128]) {
#pragma unroll
    for (int i = 0; i < 128; i++) sums[i] += i % 2 ? bias[i / 4].y : bias[i / 4].x;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      auto score = [&](int i) { return sums[i / 2 * 4 + 2 * r + i % 2]; };
      float most = best[r];
#pragma unroll
      for (int i = 0; i < 64; i++) most = fmaxf(most, score(i));
      if (most == best[r]) continue;
      u32 offset = 0;
#pragma unroll
      for (int i = 63; i >= 0; i--) offset = score(i) == most ? i / 2 * 8 + i % 2 : offset;
      best[r] = most, home[r] = column + offset;
    }
  }
  __device__ __forceinline__ void end() {
#pragma unroll
    for (int r = 0; r < 2; r++) {
#pragma unroll
      for (int step = 1; step < 4; step *= 2) {
        const float other = __shfl_xor_sync(FULL_WARP, best[r], step);
        const u32 other_home = __shfl_xor_sync(FULL_WARP, home[r], step);
        if (other > best[r] || (other == best[r] && other_home < home[r])) best[r] = other, home[r] = other_home;
      }
      const u32 own = row + 8 * r;
      if (own < rows && threadIdx.x % 4 == 0) homes[own] = home[r], squares[own] = -2 * (best[r] + own_biases[own]);
    }
  }
};

// Gives each row its nearest centre, and its squared distance from that.
extern "C" __global__ __launch_bounds__(PRODUCT_THREADS, 1) void assign(Halves rows, Halves centres, u32 slices, u32 count,
                                                                        const float* own_biases, const float* biases,
                                                                        u32* homes, float* squares) {
  Nearest nearest = {biases, own_biases, homes, squares, count, u32(centres.rows / TILE_COLUMNS)};
  grid_product(rows, centres, slices, (count + TILE_ROWS - 1) / TILE_ROWS, nearest);
}

__device__ inline float value(Halves matrix, u64 row, u32 k) { return from_half_pair(*matrix.at(row, k)).x; }

// A warp owns a row, and adds it to its centre's sums.
extern "C" __global__ void accumulate(Halves rows, u32 count, u32 dim, const u32* homes, u64* sums, u32* sizes) {
  const u64 row = grid_thread() / WARP;
  if (row >= count) return;
  const u64 home = homes[row];
  if (lane_id() == 0) atomicAdd(sizes + home, 1);
#pragma unroll 4
  for (u32 k = lane_id(); k < dim; k += WARP) atomicAdd(sums + home * dim + k, u64(i64(__float2int_rn(value(rows, row, k) * UNITS))));
}

// `draw` of `../kmeans.rs`.
__device__ inline u32 draw(u32 centre, u32 round, u32 attempt, u32 rows) {
  u64 bits = (u64(centre) << 32 | round << 16 | attempt) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15ull;
  return (bits >> 32) % rows;
}

// A warp owns a centre, or padding, and moves it. In round 0 the centres are the first rows. `plain` gets
// them row by row.
extern "C" __global__ void update(Halves rows, u32 count, u32 dim, const u32* homes, const i64* sums, const u32* sizes,
                                  u32 round, u32 balances, Halves centres, u32 clusters, float* biases, u16* plain) {
  const u64 centre = grid_thread() / WARP;
  if (centre >= centres.rows) return;
  const bool is_real = centre < clusters;
  // The centre becomes the mean of `donor`, moved by `nudge` of the way to `row`.
  u64 donor = centre, row = centre;
  float nudge = round == 0;
  const float mean_size = float(count) / clusters;
  if (is_real && round > 0 && (sizes[centre] == 0 || (balances && sizes[centre] < STARVED * mean_size))) {
    for (u32 attempt = 0; attempt < DRAWS && (attempt == 0 || sizes[donor] < CROWDED * mean_size); attempt++) {
      row = draw(centre, round, attempt, count), donor = homes[row];
    }
    nudge = NUDGE;
  }
  float squared = 0;
  for (u32 k = lane_id(); k < (dim + SLICE - 1) / SLICE * SLICE; k += WARP) {
    float place = 0;
    if (is_real && k < dim) {
      if (round > 0) place = sums[donor * dim + k] / (UNITS * sizes[donor]);
      if (nudge > 0) place += nudge * (value(rows, row, k) - place);
    }
    const u32 half = to_half_pair(place, 0);
    *centres.at(centre, k) = half;
    if (is_real && k < dim) plain[centre * dim + k] = half;
    squared += from_half_pair(half).x * from_half_pair(half).x;
  }
  squared = warp_sum(squared);
  if (lane_id() == 0) biases[centre] = is_real ? -squared / 2 : NOT_A_NUMBER;
}
