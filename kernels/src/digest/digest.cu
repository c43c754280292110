// Digests and percentiles from sorted segments, and merges of digests. The CPU forms, with the
// reasoning, are in cut.rs and merge.rs. A payload is a weight, and after `sum_weights` a running
// sum of weights. FLOAT_KEYS says whether keys stand for doubles or integers.
#include "rows.cuh"

struct Knot {
  Key key;
  u64 below, upto;
  double centre;
};

// A segment to cut, and where its knots go.
struct Job {
  u64 first_knot;
  u32 start, len;
  u32 centroids, resolution;
  u32 scale;  // where its fractions start
  u32 index;  // where its number of knots goes
};

constexpr double MIDDLE = 0.5, QUANTISER = 1 << 22;

// How far x is from low to high.
__device__ inline double fraction(Key low, Key high, Key x) {
#if FLOAT_KEYS
  auto value = [](Key key) { return __longlong_as_double(key.word[0] ^ (u64(i64(~key.word[0]) >> 63) | 1ull << 63)); };
  double a = value(low), b = value(high), v = value(x);
  if (isfinite(b - a)) return (v - a) / (b - a);
  if (!isfinite(a)) return x == high;
  if (!isfinite(b)) return !(x == low);
  return (v * 0.5 - a * 0.5) / (b * 0.5 - a * 0.5);
#else
  auto above_low = [&](Key key) {
    double sum = 0, place = 1;
    bool borrow = false;
    for (int i = 0; i < KEY_WORDS; i++, place *= 0x1p64) {
      sum += place * double(key.word[i] - low.word[i] - borrow);
      borrow = key.word[i] < low.word[i] || (borrow && key.word[i] == low.word[i]);
    }
    return sum;
  };
  return above_low(x) / above_low(high);
#endif
}

struct Sorted {
  const Row* rows;
  u32 len;

#if PAYLOAD_WORDS
  __device__ u64 rows_before(u32 index) const { return index ? rows[index - 1].payload : 0; }
  __device__ u32 index_at(u64 rank) const {
    return partition_point(0u, len, [&](u32 i) { return rows[i].payload <= rank; });
  }
#else
  __device__ u64 rows_before(u32 index) const { return index; }
  __device__ u32 index_at(u64 rank) const { return rank; }
#endif

  // Most runs are one row, which the neighbour shows.
  __device__ u32 run_start(u32 index) const {
    Key key = rows[index].key;
    if (index == 0 || rows[index - 1].key < key) return index;
    return partition_point(0u, index, [&](u32 i) { return rows[i].key < key; });
  }
  __device__ u32 run_end(u32 index) const {
    Key key = rows[index].key;
    if (index + 1 == len || key < rows[index + 1].key) return index + 1;
    return partition_point(index, len, [&](u32 i) { return !(key < rows[i].key); });
  }
  __device__ Knot knot(u32 start, u32 end) const { return {rows[start].key, rows_before(start), rows_before(end), MIDDLE}; }
};

#if PAYLOAD_WORDS
// A block owns a segment. Each thread takes a few rows in a row, so that one scan serves them all.
extern "C" __global__ void __launch_bounds__(1024) sum_weights(Row* rows, const u32* offsets) {
  constexpr int ITEMS = 4;
  u32 end = offsets[blockIdx.x + 1];
  u64 carried = 0, total;
  for (u32 base = offsets[blockIdx.x]; base < end; base += blockDim.x * ITEMS, carried += total) {
    u32 first = base + threadIdx.x * ITEMS;
    u64 sums[ITEMS], sum = 0;
#pragma unroll
    for (int k = 0; k < ITEMS; k++) sums[k] = sum += first + k < end ? rows[first + k].payload : 0;
    u64 before = carried + block_exclusive_sum(sum, total);
#pragma unroll
    for (int k = 0; k < ITEMS; k++)
      if (first + k < end) rows[first + k].payload = before + sums[k];
  }
}
#endif

// The two rows that a percentile lies between, and how far along.
struct Bracket {
  Key low, high;
  double part;
};

// A thread owns one percentile of one segment.
extern "C" __global__ void bracket(const Row* rows, const u32* offsets, u64 segments, const double* fractions,
                                   u64 count, Bracket* brackets) {
  u64 segment = grid_thread() / count;
  if (segment >= segments) return;
  Sorted sorted{rows + offsets[segment], offsets[segment + 1] - offsets[segment]};
  u64 last = sorted.rows_before(sorted.len) - 1;
  double p = fractions[grid_thread() % count], place = p * double(last), part = place - floor(place);
  u64 low = p == 1 ? last : min(u64(place), last), high = min(low + (part > 0), last);
  brackets[grid_thread()] = {sorted.rows[sorted.index_at(low)].key, sorted.rows[sorted.index_at(high)].key, part};
}

// A block owns a segment, and writes its knots in order.
extern "C" __global__ void __launch_bounds__(1024) cut(const Row* rows, const Job* jobs, const double* scales, Knot* all_knots, u32* counts) {
  __shared__ u32 runs_seen;
  const Job job = jobs[blockIdx.x];
  const Sorted sorted{rows + job.start, job.len};
  Knot* knots = all_knots + job.first_knot;
  if (threadIdx.x == 0) runs_seen = 0;
  __syncthreads();

  // Each thread hops over the runs that start in its share, until the block has seen too many.
  u32 from = u64(job.len) * threadIdx.x / blockDim.x, to = u64(job.len) * (threadIdx.x + 1) / blockDim.x;
  u32 first = from && from < to ? sorted.run_end(from - 1) : from, runs = 0, total;
  for (u32 i = first; i < to; i = sorted.run_end(i)) {
    runs++;
    if (atomicAdd(&runs_seen, 1) >= job.centroids) break;
  }
  u32 place = block_exclusive_sum(runs, total);
  if (total <= job.centroids) {
    for (u32 i = first, end; i < to; i = end) knots[place++] = sorted.knot(i, end = sorted.run_end(i));
    if (threadIdx.x == 0) counts[job.index] = total;
    return;
  }

  const u64 count = sorted.rows_before(job.len);
  auto rank = [&](u32 cut) {
    return cut == job.resolution ? count - 1 : min(u64(scales[job.scale + cut] * double(count)), count - 1);
  };
  u32 written = 0;
  for (u32 base = 0; base <= job.resolution; base += blockDim.x, written += total) {
    u32 cut = base + threadIdx.x;
    Knot knot;
    bool is_new = false;
    if (cut <= job.resolution) {
      u32 index = sorted.index_at(rank(cut));
      knot = sorted.knot(sorted.run_start(index), sorted.run_end(index));
      is_new = cut == 0 || rank(cut - 1) < knot.below;
    }
    place = written + block_exclusive_sum(u32(is_new), total);
    if (is_new) knots[place] = knot;
  }
  if (threadIdx.x == 0) counts[job.index] = written;
}

// A warp owns the gap after one knot; each job has `gaps` warps.
extern "C" __global__ void centres(const Row* rows, const Job* jobs, u64 job_count, u64 gaps, const u32* counts,
                                   Knot* all_knots) {
  u64 warp = grid_thread() / WARP;
  if (warp >= job_count * gaps) return;
  const Job job = jobs[warp / gaps];
  if (warp % gaps + 1 >= counts[job.index]) return;
  Knot* knot = all_knots + job.first_knot + warp % gaps;
  u64 gap = knot[1].below - knot->upto;
  if (gap == 0) return;
  const Sorted sorted{rows + job.start, job.len};
  const Key low = knot->key, high = knot[1].key;
  const u32 end = sorted.index_at(knot[1].below);
  double sum = 0;
#pragma unroll 4
  for (u32 i = sorted.index_at(knot->upto) + lane_id(); i < end; i += WARP) {
    double weight = sorted.rows_before(i + 1) - sorted.rows_before(i);
    sum += weight * (fraction(low, high, sorted.rows[i].key) + QUANTISER - QUANTISER);
  }
  sum = warp_sum(sum);
  if (lane_id() == 0) knot->centre = min(sum / double(gap), 1.0);
}

#if PAYLOAD_WORDS
// A thread owns a knot of a source, and makes it a row weighted with half the gaps beside it.
// The sources lie end to end, and only the first knot of one has no rows below it.
extern "C" __global__ void weigh_knots(const Knot* knots, u64 count, Row* rows) {
  u64 i = grid_thread();
  if (i >= count) return;
  Knot knot = knots[i];
  u64 before = knot.below ? knot.below - knots[i - 1].upto : 0;
  u64 after = i + 1 < count && knots[i + 1].below ? knots[i + 1].below - knot.upto : 0;
  rows[i] = {knot.key, before / 2 + (knot.upto - knot.below) + (after + 1) / 2};
}

__device__ inline u64 spread(u64 gap, double fraction) { return min(u64(fraction * double(gap + 1)), gap); }

struct Source {
  const Knot* knots;
  u32 len;

  __device__ u32 knots_upto(Key key) const {
    return partition_point(0u, len, [&](u32 i) { return !(key < knots[i].key); });
  }
  __device__ u64 gap(u32 i) const { return i + 1 < len ? knots[i + 1].below - knots[i].upto : 0; }

  __device__ void add_counts(Knot& sum, u32 passed) const {
    if (passed == 0) return;
    Knot knot = knots[passed - 1];
    u64 rows = gap(passed - 1);
    if (!(knot.key == sum.key))
      knot.below = knot.upto += rows ? spread(rows, fraction(knot.key, knots[passed].key, sum.key)) : 0;
    sum.below += knot.below, sum.upto += knot.upto;
  }

  // Adds the rows between two keys, and the fractions at which they lie.
  __device__ void add_moment(Key low, Key high, u32 passed, u64& rows, double& sum) const {
    double moment = 0;
    for (u32 i = passed ? passed - 1 : 0; i < len && knots[i].key < high; i++) {
      Knot knot = knots[i];
      double start = 0;
      if (low < knot.key) start = fraction(low, high, knot.key), rows += knot.upto - knot.below;
      moment += double(knot.upto - knot.below) * start;
      u64 between = gap(i);
      if (between == 0) continue;
      Key next = knots[i + 1].key;
      u64 skipped = knot.key < low ? spread(between, fraction(knot.key, next, low)) : 0;
      u64 taken = (high < next ? spread(between, fraction(knot.key, next, high)) : between) - skipped;
      double end = high < next ? 1 : fraction(low, high, next);
      moment += double(taken) * (start + knot.centre * (end - start)), rows += taken;
    }
    sum += moment;
  }
};

// A thread owns a knot of a merge, and sums the sources there; each job has `slots` threads.
// Job j's sources are firsts[j] to firsts[j + 1], and source s's knots are starts[s] to starts[s + 1].
extern "C" __global__ void recount(const Knot* sources, const u32* starts, const u32* firsts, const Job* jobs,
                                   u64 job_count, u64 slots, const u32* counts, u32 wants_centres, Knot* all_knots) {
  if (grid_thread() >= job_count * slots) return;
  const Job job = jobs[grid_thread() / slots];
  const u32 slot = grid_thread() % slots;
  if (slot >= counts[job.index]) return;
  Knot* knot = all_knots + job.first_knot + slot;
  Knot sum{knot->key, 0, 0, 0};
  u64 gap = 0;
  for (u32 s = firsts[job.index]; s < firsts[job.index + 1]; s++) {
    Source source{sources + starts[s], starts[s + 1] - starts[s]};
    u32 passed = source.knots_upto(sum.key);
    source.add_counts(sum, passed);
    if (wants_centres && slot + 1 < counts[job.index]) source.add_moment(sum.key, knot[1].key, passed, gap, sum.centre);
  }
  knot->below = sum.below, knot->upto = sum.upto;
  knot->centre = gap ? max(min(sum.centre / double(gap), 1.0), 0.0) : MIDDLE;
}
#endif
