// The walk of a k-d tree; `cpu.rs` takes the same steps, and `mod.rs` explains the structs.
// Defined by the host: METRIC, EMBEDDED, AXES, USED_AXES, ROW_VALUES.
#include "metrics.cuh"

struct Point {
  double image[AXES];
  u32 row, root;
};

struct alignas(16) Node {
  double low[AXES], high[AXES];
  u32 first, end, right, least_row;
};

struct Reach {
  double linear, root, noise;

  __device__ double at(double distance) const {
    distance = fmax(distance, 0.0);
    return (linear * distance + (noise > 0 ? sqrt(root * distance + noise) : 0)) * (1 + 1e-9);
  }
};

struct alignas(16) Match {
  double distance;
  u64 row;

  __device__ bool operator<(const Match& other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

// Rows are numbered in 32 bits, so no tree is deeper.
constexpr int MOST_LEVELS = 32;

__device__ inline double gap(const double* image, const double* low, const double* high) {
  double most = 0;
#pragma unroll
  for (int axis = 0; axis < USED_AXES; axis++) most = fmax(most, fmax(low[axis] - image[axis], image[axis] - high[axis]));
  return most;
}

// Puts `match` in a heap, the worst on top, whose place `hole` is free.
__device__ inline void sift_down(Match* heap, u32 count, u32 hole, Match match) {
  for (u64 child = 2ull * hole + 1; child < count; child = 2 * child + 1) {
    Match worse = heap[child];
    if (child + 1 < count) {
      const Match second = heap[child + 1];
      if (worse < second) worse = second, child++;
    }
    if (!(match < worse)) break;
    heap[hole] = worse, hole = child;
  }
  heap[hole] = match;
}

__device__ inline void make_heap(Match* heap, u32 count) {
  for (u32 hole = count / 2; hole--;) sift_down(heap, count, hole, heap[hole]);
}

// A thread owns a point and its list. A warp's points lie together, so it reads the same nodes.
extern "C" __global__ void walk(const Node* __restrict__ nodes, const Point* __restrict__ points,
                                const double* __restrict__ values, Reach reach_of, double p, double radius, u32 first,
                                u32 queries, u32 width, u32* counts, Match* __restrict__ matches) {
  if (grid_thread() >= queries) return;
  const u32 query = first + grid_thread();
  const Point own = points[query];
  auto values_of = [&](u32 point) { return EMBEDDED ? values + u64(point) * AXES : points[point].image; };
  Match* heap = matches + grid_thread() * width;
  Match worst = {radius, ~0u};
  double reach = reach_of.at(radius);
  u32 stack[MOST_LEVELS], depth = 0, count = 0;
  stack[depth++] = own.root;
  while (depth) {
    // Threads find their next leaves apart, and then read them together.
    u32 start = 0, end = 0;
    while (depth && start == end) {
      const u32 index = stack[--depth];
      const Node& node = nodes[index];
      if (gap(own.image, node.low, node.high) > reach || worst < Match{0, node.least_row}) continue;
      if (node.right == 0) {
        start = node.first, end = node.end;
      } else {
        const u32 left = index + 1, right = index + node.right;
        const bool is_left = gap(own.image, nodes[left].low, nodes[left].high) <= gap(own.image, nodes[right].low, nodes[right].high);
        stack[depth++] = is_left ? right : left;
        stack[depth++] = is_left ? left : right;
      }
    }
    for (u32 other = start; other < end; other++) {
      const Point& point = points[other];
      if (other == query || gap(own.image, point.image, point.image) > reach) continue;
      const Match match = {fabs(pair_distance<METRIC, 1>(values_of(query), values_of(other), ROW_VALUES, p)), point.row};
      if (!(match < worst)) continue;
      if (count == width) {
        sift_down(heap, count, 0, match);
      } else {
        heap[count++] = match;
        if (count < width) continue;
        make_heap(heap, count);
      }
      worst = heap[0];
      reach = reach_of.at(worst.distance);
    }
  }

  counts[grid_thread()] = count;
  if (count < width) make_heap(heap, count);
  while (count > 1) {
    const Match last = heap[--count];
    heap[count] = heap[0];
    sift_down(heap, count, 0, last);
  }
}
