// From scores to answers: keeps the columns that might be among a query's nearest, measures those in
// double precision, and sorts them. Defined by the host: METRIC, LEFT, RIGHT, ROW_LANES, DOT, INVALID,
// OVERFLOWED.
#include "bound.cuh"
#include "candidates.cuh"
#include "lists.cuh"
#include "metrics.cuh"
#include "select.cuh"

struct Finishing {
  const LEFT* queries;
  const RIGHT* values;
  // The row of each column, and its bias.
  const u32* rows;
  const float* biases;
  const float* norms;
  float* thresholds;
  // 12 bytes for each entry of each block. Null if they are in shared memory.
  u64* scratch;
  // k for each query. If `counts` is null nothing is measured, and only the thresholds are raised.
  double* distances;
  u32* matches;
  u32* counts;
  Bound bound;
  double p, radius;
  u32 dim, k, capacity, count;
};

extern __shared__ u64 shared_words[];
__shared__ u32 filled, queued;

// Sorts by key and then by row. This network takes any length, as every comparison is ascending.
__device__ inline void block_sort(u64* keys, u32* rows, u32 count) {
  for (u32 size = 2; size / 2 < count; size *= 2) {
    for (u32 gap = size / 2; gap; gap /= 2) {
      for (u32 t = threadIdx.x, low; (low = 2 * t - (t & gap - 1)) < count; t += blockDim.x) {
        const u32 high = 2 * gap == size ? low ^ size - 1 : low + gap;
        if (high >= count) continue;
        const u64 a = keys[low], b = keys[high];
        const u32 a_row = rows[low], b_row = rows[high];
        if (b < a || (b == a && b_row < a_row)) keys[low] = b, keys[high] = a, rows[low] = b_row, rows[high] = a_row;
      }
      __syncthreads();
    }
  }
}

// One query's entries, held by a block, which makes every call together. The first `settled` are matches:
// a distance's key and a row, in order. The rest, up to `filled`, are candidates: a score above the key of
// what is assured of it, and a column. They never overflow: if scores cannot thin them out, distances do.
struct Sieve {
  const Finishing& job;
  const LEFT* query;
  u64* keys;
  u32* places;
  float norm, threshold;
  u32 settled;

  __device__ __forceinline__ void raise(u32 kth_key) {
    const float kth = from_ordered_key(~kth_key);
    threshold = fmaxf(threshold, DOT ? kth : __double2float_rd(job.bound.floor(norm, job.bound.reach(norm, kth))));
  }

  // Takes each thread's scores. NaN is none, and infinity is unknown. `doubt(i)` is how far a score may
  // lie above the product's.
  template <int N, class C, class D> __device__ __forceinline__ void offer(const float (&scores)[N], C column, D doubt) {
    u32 waiting = (1 << N) - 1;
    while (true) {
#pragma unroll
      for (int i = 0; i < N; i++) {
        if (waiting >> i & 1 && scores[i] >= threshold) {
          const u32 place = atomicAdd(&filled, 1);
          if (place >= job.capacity) continue;
          float assured = scores[i] == INFINITE ? -INFINITE : __fsub_rd(scores[i], doubt(i));
          if (DOT && scores[i] != INFINITE) assured = __fmaf_rd(-2 * norm, job.biases[column(i)], assured);
          keys[place] = u64(__float_as_uint(scores[i])) << 32 | ~ordered_key(assured);
          places[place] = column(i);
        }
        waiting &= ~(1 << i);
      }
      if (!__syncthreads_or(waiting)) return;
      const u32 count = tighten(job.capacity);
      if (2 * count > job.capacity + job.k) settled = settle_early(job, query, keys, places, settled, count);
    }
  }

  // Raises the threshold to what the k-th best candidate allows, and returns how many entries are left.
  __device__ __forceinline__ u32 tighten(u32 count) {
    if (count - settled >= job.k) {
      raise(block_select<u32>(count - settled, job.k, [&](u32 i) { return u32(keys[settled + i]); }).key);
    }
    if (threadIdx.x == 0) filled = settled;
    // In place: a round writes only where it, or a round before it, has read.
    for (u32 start = settled; start < count; start += blockDim.x) {
      const u32 i = start + threadIdx.x;
      const u64 key = i < count ? keys[i] : ~0ull;
      const u32 column = i < count ? places[i] : 0;
      __syncthreads();
      if (__uint_as_float(key >> 32) >= threshold) {
        const u32 place = atomicAdd(&filled, 1);
        keys[place] = key, places[place] = column;
      }
    }
    __syncthreads();
    count = filled;
    __syncthreads();
    return count;
  }

  // One copy for all the places that seldom need it.
  __device__ __noinline__ static u32 settle_early(const Finishing& job, const LEFT* query, u64* keys, u32* places,
                                                  u32 settled, u32 count) {
    return settle(job, query, keys, places, settled, count);
  }

  // Measures the candidates, and returns how many of the k best matches there are.
  __device__ __forceinline__ static u32 settle(const Finishing& job, const LEFT* query, u64* keys, u32* places,
                                               u32 settled, u32 count) {
    const u32 dim = job.dim, groups = blockDim.x / ROW_LANES;
    const RIGHT* values = job.values;
    for (u32 i = settled + threadIdx.x; i < count; i += blockDim.x) places[i] = job.rows[places[i]];
    __syncthreads();
    // The formula has few loads in flight, so whole rows are asked for a turn ahead.
    auto prefetch = [&](u32 i) {
      if (i >= count) return;
      const u8* row = (const u8*)(values + u64(places[i]) * dim);
      for (u32 byte = threadIdx.x % ROW_LANES * 128; byte < dim * sizeof(RIGHT); byte += ROW_LANES * 128) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + byte));
      }
    };
    prefetch(settled + threadIdx.x / ROW_LANES);
    for (u32 i = settled + threadIdx.x / ROW_LANES; i < count; i += groups) {
      prefetch(i + groups);
      const double distance = pair_distance<METRIC, ROW_LANES>(query, values + u64(places[i]) * dim, dim, job.p);
      if (threadIdx.x % ROW_LANES == 0) keys[i] = distance <= job.radius ? ordered_key(distance) : ~0ull;
    }
    __syncthreads();
    block_sort(keys, places, count);
    settled = min(count, job.k);
    if (settled && keys[settled - 1] == ~0ull) settled = partition_point(0u, settled, [&](u32 i) { return keys[i] != ~0ull; });
    if (threadIdx.x == 0) filled = settled;
    __syncthreads();
    return settled;
  }
};

// Offers the scores of some groups of a query's tiles. A thread owns a piece.
__device__ __forceinline__ void block_offer_groups(Sieve& sieve, const Lists& lists, u32 query, const u32* groups,
                                                   u32 count, bool is_scored) {
  for (u32 start = 0; start < count * GROUP_PIECES; start += blockDim.x) {
    const u32 own = start + threadIdx.x, piece = own % GROUP_PIECES;
    float scores[PIECE_SCORES], best = NOT_A_NUMBER;
    uint4 gaps = {};
    u32 first = 0, end = 0;
    if (own < count * GROUP_PIECES) {
      const u32 group = groups[own / GROUP_PIECES], tile = group / TILE_GROUPS, lane = group % TILE_GROUPS;
      const u64 place = u64(query) * lists.depth * lists.tiles + tile;
      const u32 list = lists.list(query * lists.depth + tile / lists.tiles);
      best = is_scored ? lists.best(place)[lane].x : INFINITE;
      if (is_scored) gaps = lists.piece(place, piece)[lane];
      first = lists.starts[list] + (tile % lists.tiles * GROUP_PIECES + piece) * PIECE_COLUMNS + 2 * lane;
      end = lists.starts[list + 1];
    }
    auto column = [&](int i) { return first + i / 2 * 8 + i % 2; };
    auto gap = [&](int i) {
      const u32 pair = i < 2 ? gaps.x : i < 4 ? gaps.y : i < 6 ? gaps.z : gaps.w;
      return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    };
    // A gap was rounded to a float, and then lost under 1/128 of itself.
#pragma unroll
    for (int i = 0; i < PIECE_SCORES; i++) scores[i] = first < end ? __fmaf_ru(gap(i), -0.99999f, best) : NOT_A_NUMBER;
    if (best == INFINITE) {
#pragma unroll
      for (int i = 0; i < PIECE_SCORES; i++) {
        scores[i] = column(i) < end && !isnan(sieve.job.biases[column(i)]) ? INFINITE : NOT_A_NUMBER;
      }
    }
    sieve.offer(scores, column, [&](int i) { return gap(i) * 0.008f + fabsf(scores[i]) * 2.4e-7f; });
  }
}

// The groups' best scores give a first threshold, which only a few groups pass.
__device__ __forceinline__ void block_offer_lists(Sieve& sieve, const Lists& lists, u32 query, u32* queue) {
  const u32 groups = lists.depth * lists.tiles * TILE_GROUPS;
  const bool is_scored = lists.pieces && !isinf(sieve.norm);
  const float2* bests = lists.bests + u64(query) * groups;
  if (is_scored && groups / 2 >= sieve.job.k) {
    sieve.raise(block_select<u32>(groups, sieve.job.k, [&](u32 i) { return ~ordered_key(fmaxf(bests[i].y, -INFINITE)); }).key);
  }
  u32 waiting = 0;
  for (u32 start = 0; start < groups; start += blockDim.x) {
    const u32 group = start + threadIdx.x;
    const bool passes = group < groups && (!is_scored || bests[group].x >= sieve.threshold);
    if (passes) queue[atomicAdd(&queued, 1)] = group;
    waiting += __syncthreads_count(passes);
    if (waiting >= blockDim.x || start + blockDim.x >= groups) {
      if (threadIdx.x == 0) queued = 0;
      block_offer_groups(sieve, lists, query, queue, waiting, is_scored);
      waiting = 0;
    }
  }
}

// A block owns a query at a time. Its columns come from `listed` if that has entries, and else from
// `lists`. Shared memory has two words for each thread, and then the entries unless there is scratch.
extern "C" __global__ __launch_bounds__(512, 2) void finish(const __grid_constant__ Finishing job, Lists lists,
                                                            Candidates listed) {
  u64* keys = job.scratch ? job.scratch + u64(blockIdx.x) * (job.capacity / 2 * 3) : shared_words + blockDim.x;
  for (u32 query = blockIdx.x; query < job.count; query += gridDim.x) {
    const float norm = job.norms[query], threshold = job.thresholds[query];
    const u32 count = listed.entries ? listed.counts[query] : 0;
    if (isnan(norm) || count > listed.capacity || (isinf(norm) && (listed.entries || !job.counts))) {
      if (job.counts && threadIdx.x == 0) job.counts[query] = isnan(norm) ? INVALID : OVERFLOWED;
      continue;
    }
    Sieve sieve = {job, job.queries + u64(query) * job.dim, keys, (u32*)(keys + job.capacity), norm, fmaxf(threshold, -INFINITE)};
    __syncthreads();
    if (threadIdx.x == 0) filled = queued = 0;
    __syncthreads();
    if (!listed.entries) block_offer_lists(sieve, lists, query, (u32*)shared_words);
    for (u32 start = 0; start < count; start += blockDim.x) {
      const Candidate entry = start + threadIdx.x < count ? listed.of(query)[start + threadIdx.x] : Candidate{NOT_A_NUMBER};
      const float scores[1] = {entry.score};
      sieve.offer(scores, [&](int) { return entry.column; }, [](int) { return 0.0f; });
    }

    u32 entries = filled;
    __syncthreads();
    if (!job.counts || entries - sieve.settled > job.k + job.k / 16 + 6) entries = sieve.tighten(entries);
    if (!job.counts) {
      if (threadIdx.x == 0) job.thresholds[query] = sieve.threshold;
      continue;
    }
    sieve.settled = Sieve::settle(job, sieve.query, keys, sieve.places, sieve.settled, entries);
    for (u32 i = threadIdx.x; i < sieve.settled; i += blockDim.x) {
      job.distances[u64(query) * job.k + i] = from_ordered_key(keys[i]);
      job.matches[u64(query) * job.k + i] = sieve.places[i];
    }
    if (threadIdx.x == 0) job.counts[query] = sieve.settled;
  }
}
