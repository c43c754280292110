// The steps of NN-Descent that read rows as they were given.
// Defined by the host: ROW_LANES, WARPS, MOST_WIDTH, and see `points.cuh`.
#include "points.cuh"
#include "product.cuh"
#include "select.cuh"

// A warp owns a point, and writes its image. Products are centred and scaled, and an outlier is clamped.
extern "C" __global__ void pack(Points points, u32 count, const double* centre, double scale, float* norms) {
  const u64 point = grid_thread() / WARP;
  if (point >= count) return;
  const Vector<ELEMENT, WARP> vector = {points.row(point), points.dim};
  const Stats stats = IS_PRODUCT && DOT ? Stats() : METRIC::stats(vector);
  WORD* image = (WORD*)(points.images + point * points.chunks);
  const u32 words = points.chunks * 16 / sizeof(WORD);
  float squared = 0;
#if IS_PRODUCT
  constexpr double MOST = HALF ? 65504 : 1e15;
  auto value = [&](u32 k) -> float {
    return k < points.dim ? fmin(fmax((METRIC::embed(vector, k, stats) - centre[k]) * scale, -MOST), MOST) : 0;
  };
#endif
  for (u32 k = lane_id(); k < words; k += WARP) {
#if HALF
    image[k] = to_half_pair(value(2 * k), value(2 * k + 1));
    const float2 rounded = from_half_pair(image[k]);
    squared += rounded.x * rounded.x + rounded.y * rounded.y;
#elif IS_PRODUCT
    image[k] = value(k);
#else
    image[k] = k < METRIC::words(points.dim) ? METRIC::embed(vector, k, stats) : 0;
#endif
  }
  squared = warp_sum(squared);
  if (lane_id() == 0) norms[point] = squared;
}

struct alignas(16) Match {
  double distance;
  u64 row;
};

// The struct of `gpu.rs`.
struct Measuring {
  const u64* lists;
  const u32 *sources, *numbers;
  double radius;
  u32 count, width, measured, k;
};

// A warp owns a source. It measures the start of its list in double precision, and writes the best k
// in order. `counts` gets how many are within the radius, or ~0 if the list is short of k.
extern "C" __global__ void measure(Points points, Measuring job, u32* counts, Match* matches) {
  __shared__ double all_distances[WARPS][MOST_WIDTH];
  __shared__ u32 all_rows[WARPS][MOST_WIDTH];
  const u64 slot = grid_thread() / WARP;
  if (slot >= job.count) return;
  double* distances = all_distances[warp_id()];
  u32* rows = all_rows[warp_id()];
  const u32 source = job.sources[slot];
  const u64* list = job.lists + u64(source) * job.width;
  const u32 len = partition_point(0u, job.measured, [&](u32 rank) { return u32(list[rank]) != ~0u; });
  for (u32 i = lane_id(); i < len; i += WARP) rows[i] = points.picks[u32(list[i])];
  __syncwarp();
  for (u32 i = lane_id() / ROW_LANES; i < len; i += WARP / ROW_LANES) {
    const ELEMENT* other = points.values + u64(rows[i]) * points.dim;
    const double distance = pair_distance<METRIC, ROW_LANES>(points.row(source), other, points.dim, points.p);
    if (lane_id() % ROW_LANES == 0) distances[i] = distance + 0.0;
  }
  __syncwarp();
  for (u32 i = lane_id(); i < len; i += WARP) rows[i] = job.numbers[u32(list[i])];
  __syncwarp();

  u32 within = 0;
  for (u32 i = lane_id(); i < len; i += WARP) {
    const double distance = distances[i];
    const u32 row = rows[i];
    u32 rank = 0;
    for (u32 j = 0; j < len; j++) rank += distances[j] < distance || (distances[j] == distance && rows[j] < row);
    if (rank < job.k) matches[slot * job.k + rank] = {distance, row}, within += distance <= job.radius;
  }
  within = warp_sum(within);
  if (lane_id() == 0) counts[slot] = len < job.k ? ~0u : within;
}
