// The distances of pairs of vectors. Defined by the host: METRIC, LEFT, RIGHT, PAIR_LANES.
#include "metrics.cuh"

// PAIR_LANES lanes own a pair. A stride of 0 repeats one vector.
extern "C" __global__ void paired(const LEFT* a, u64 a_stride, const RIGHT* b, u64 b_stride, u64 rows, u32 dim,
                                  double p, double* distances) {
  const u64 row = grid_thread() / PAIR_LANES;
  if (row >= rows) return;
  const double distance = pair_distance<METRIC, PAIR_LANES>(a + row * a_stride, b + row * b_stride, dim, p);
  if (threadIdx.x % PAIR_LANES == 0) distances[row] = distance;
}
