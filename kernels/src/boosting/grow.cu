// Choosing splits, as split.rs does and explains, and making the next level.
#include "tree.cuh"

constexpr int SPLIT_THREADS = BINS < WARP ? WARP : BINS;

struct Feature {
  u32 bins, is_categorical;
};

struct Candidate {
  double gain;
  Sums left, total;
  u32 left_bins[8];
};

// Of equal gains, the one with the lower order wins.
struct Choice {
  double gain;
  u32 order;
  __device__ void offer(Choice other) {
    if (other.gain > gain || (other.gain == gain && other.order < order)) *this = other;
  }
};

// Every lane holds the best.
__device__ inline Choice warp_best(Choice best) {
#pragma unroll
  for (int step = WARP / 2; step; step /= 2)
    best.offer({__shfl_xor_sync(FULL_WARP, best.gain, step), __shfl_xor_sync(FULL_WARP, best.order, step)});
  return best;
}

// Each thread holds the sum up to and including its own, and all hold the block's `total`.
__device__ inline Sums block_inclusive_sums(Sums own, Sums& total) {
  Sums before{block_exclusive_sum(own.count, total.count), block_exclusive_sum(own.gradient, total.gradient)};
#if CONSTANT_HESSIAN
  before.hessian = before.count << 18, total.hessian = total.count << 18;
#else
  before.hessian = block_exclusive_sum(own.hessian, total.hessian);
#endif
  return before + own;
}

// A block owns one feature (blockIdx.x) of one node, and a thread one bin. The larger of two
// siblings gets its histogram here, by subtraction.
extern "C" __global__ void __launch_bounds__(SPLIT_THREADS)
    find_splits(const Level* level, const Pair* pairs, const Feature* features, const i64* above, i64* histograms,
                const u32* largest, Limits limits, Candidate* candidates) {
  __shared__ Sums shared[SPLIT_THREADS];
  __shared__ double pulls[SPLIT_THREADS];
  __shared__ Choice bests[SPLIT_THREADS / WARP];
  const u32 node = blockIdx.y, bin = threadIdx.x;
  if (node >= level->nodes) return;
  const Pair pair = pairs[node / 2];
  const Feature feature = features[blockIdx.x];
  auto cell = [&](u64 node, int plane) {
    return ((node * ((gridDim.x + LANES - 1) / LANES) + blockIdx.x / LANES) * PLANES + plane) * PLANE + bin * LANES + blockIdx.x % LANES;
  };
  i64 planes[3] = {};
#pragma unroll
  for (int plane = 0; plane < PLANES; plane++) {
    if (bin >= feature.bins) continue;
    planes[plane] = histograms[cell(node / 2 * 2 + pair.smaller, plane)];
    if (node % 2 != pair.smaller) histograms[cell(node, plane)] = planes[plane] = above[cell(pair.parent, plane)] - planes[plane];
  }
  const Sums own{planes[0], planes[1], CONSTANT_HESSIAN ? planes[0] << 18 : planes[2]};
  const Units units(largest);
  Sums total, upto = block_inclusive_sums(own, total);
  shared[bin] = own;
  __syncthreads();
  const Sums missing = shared[0];

  // Each thread judges up to two splits. `place` is its bin's place in the order of categories.
  Sums lefts[2] = {};
  double lambda = 0;
  u32 place = ~0u, common = 0;
  const bool is_subset = feature.is_categorical && feature.bins - 1 > FEW_CATEGORIES;
  if (is_subset) {
    const bool is_common = bin > 0 && own.count >= min(RARE, limits.least_rows);
    const double pull = double(own.gradient) * units.gradient / (double(own.hessian) * units.hessian + SMOOTHING);
    pulls[bin] = is_common ? pull : __longlong_as_double(-1);
    common = __syncthreads_count(is_common);
    if (is_common) {
      place = 0;
      for (u32 other = 1; other < feature.bins; other++) place += pulls[other] < pull || (pulls[other] == pull && other < bin);
      shared[place] = own;
    }
    __syncthreads();
    const bool is_end = bin < min(MOST_LEFT, (common + 1) / 2);
    Sums unused;
    for (int side = 0; side < 2; side++) {
      Sums left = block_inclusive_sums(is_end ? shared[side ? common - 1 - bin : bin] : Sums{}, unused);
      if (is_end) (side ? lefts[1] : lefts[0]) = left;
    }
    lambda = CATEGORY_LAMBDA;
  } else if (bin > 0 && own.count > 0) {
    lefts[0] = feature.is_categorical ? own : upto - missing;
    if (!feature.is_categorical && missing.count > 0) lefts[1] = upto;
  }

  auto score = [&](Sums sums, double lambda) {
    double gradient = double(sums.gradient) * units.gradient;
    return gradient * gradient / (double(sums.hessian) * units.hessian + (limits.lambda + lambda));
  };
  auto is_large = [&](Sums sums) { return sums.count >= limits.least_rows && double(sums.hessian) * units.hessian >= limits.least_hessian; };
  const double unsplit = score(total, 0);
  Choice best{0, ~0u};
#pragma unroll
  for (int side = 0; side < 2; side++) {
    if (!is_large(lefts[side]) || !is_large(total - lefts[side])) continue;
    double gain = score(lefts[side], lambda) + score(total - lefts[side], lambda) - unsplit;
    if (gain > NOISE * unsplit) best.offer({gain, 2 * bin + side});
  }
  best = warp_best(best);
  if (lane_id() == 0) bests[warp_id()] = best;
  __syncthreads();
  for (int warp = 0; warp < SPLIT_THREADS / WARP; warp++) best.offer(bests[warp]);

  Candidate* candidate = candidates + u64(node) * gridDim.x + blockIdx.x;
  const u32 last = best.order / 2, side = best.order % 2;
  const Sums left = side ? lefts[1] : lefts[0];
  if (bin == last) candidate->left = left;
  if (bin == 0) candidate->gain = best.gain, candidate->total = total;
  const bool is_left_larger = __syncthreads_or(bin == last && 2 * left.count > total.count);
  const bool goes_left = is_subset                ? place < common && (side ? common - 1 - place : place) <= last
                         : feature.is_categorical ? bin == last
                         : bin == 0               ? side || (missing.count == 0 && is_left_larger)
                                                  : bin <= last;
  const u32 word = __ballot_sync(FULL_WARP, goes_left);
  if (lane_id() == 0) candidate->left_bins[warp_id()] = word;
  if (bin >= SPLIT_THREADS / WARP && bin < 8) candidate->left_bins[bin] = 0;
}

__device__ inline Node leaf(Sums sums, Units units, Limits limits) {
  Node node{};
  node.weight = double(sums.hessian) * units.hessian, node.count = sums.count;
  node.value = 0 - limits.learning_rate * (double(sums.gradient) * units.gradient / (node.weight + limits.lambda));
  return node;
}

// One block splits a level. A warp finds each node's best feature; a thread then makes its children.
extern "C" __global__ void __launch_bounds__(1024)
    grow(Level* level, const Candidate* candidates, u32 features, const u32* largest, Limits limits, Node* nodes, Pair* next_pairs) {
  __shared__ u32 chosen[1024];
  const Level own = *level;
  const Units units(largest);
  u32 pairs = 0, listed = 0, more_pairs, more_listed;
  for (u32 base = 0; base < own.nodes; base += 1024, pairs += more_pairs, listed += more_listed) {
    for (u32 i = warp_id(); i < min(1024, own.nodes - base); i += 1024 / WARP) {
      Choice best{0, 0};
      for (u32 feature = lane_id(); feature < features; feature += WARP)
        best.offer({candidates[u64(base + i) * features + feature].gain, feature});
      best = warp_best(best);
      if (lane_id() == 0) chosen[i] = best.order;
    }
    __syncthreads();
    const u32 index = base + threadIdx.x, feature = index < own.nodes ? chosen[threadIdx.x] : 0;
    const Candidate* best = candidates + u64(index) * features + feature;
    const bool splits = index < own.nodes && best->gain > 0;
    const u32 rows = splits ? min(best->left.count, best->total.count - best->left.count) : 0;
    const u32 pair = pairs + block_exclusive_sum(u32(splits), more_pairs), start = listed + block_exclusive_sum(rows, more_listed);
    if (own.first + index == 0) nodes[0] = leaf(best->total, units, limits);
    if (!splits) continue;
    Node* node = nodes + own.first + index;
    node->feature = feature, node->left = own.first + own.nodes + 2 * pair, node->gain = best->gain;
    for (int i = 0; i < 8; i++) node->left_bins[i] = best->left_bins[i];
    nodes[node->left] = leaf(best->left, units, limits), nodes[node->left + 1] = leaf(best->total - best->left, units, limits);
    next_pairs[pair] = {index, 2 * best->left.count > best->total.count, start, start + rows, start};
  }
  if (threadIdx.x == 0) level[1] = {own.first + own.nodes, 2 * pairs, listed};
}
