// The graph walk; `../walk/mod.rs` explains it. Defined by the host: METRIC, LEFT, RIGHT, DOT, DEGREE,
// HALF if halves are scored and not the rows as given, and SPILLED if a walk's tables are in global memory.
//
// A block owns a query. In a crew, the first block to start leads, and the others only score what it
// posts. No block ever waits for one that has not started, and the list is the same whoever scores.
#include "candidates.cuh"
#include "metrics.cuh"
#include "product.cuh"
#include "select.cuh"

constexpr u32 NONE = ~0u;
// The lanes that share a row: together they read one slice of its halves.
constexpr u32 GROUP = 8;
// A table in which a column is this far from its place is nearly full.
constexpr u32 MOST_PROBES = 40;

// What a crew shares. The columns that are posted follow it, and then their keys.
struct Board {
  // The columns that are posted, above the first that nobody has claimed. NONE are posted at the end.
  u64 work;
  u32 arrivals, scored;
};

struct Walking {
  Halves halves, query_halves;
  const RIGHT* values;
  const LEFT* queries;
  // For each column: its row, its links, its bias, and a bias that is NaN unless it is eligible.
  const u32 *rows, *links;
  const float *biases, *masked;
  // The first column of each list, and each query's `depth` nearest lists.
  const u32 *starts, *probes;
  // Null, or a column for each query to pass over.
  const u32* hidden;
  u64 *scratch, *boards;
  double p;
  u32 dim, slices, depth, size, parents, slots, k, crew, scratch_words, board_words;
};

extern __shared__ uint4 shared_chunks[];

// Scores columns for one query. A lower key is nearer.
struct Scorer {
  const Walking& job;
  const LEFT* query;
  float weight;

  // Calls put(i, key) for the columns from `first` to `end`, ROWS at a time for each group of lanes.
  template <int ROWS, class C, class P> __device__ __forceinline__ void block_score(u32 first, u32 end, C column_of, P put) const {
    const u32 lane = threadIdx.x % GROUP, groups = WARP / GROUP;
    for (u32 start = first + warp_id() * groups * ROWS; start < end; start += blockDim.x / GROUP * ROWS) {
      auto index = [&](u32 r) { return start + r * groups + lane_id() / GROUP; };
#if HALF
      const uint4* rows[ROWS];
      float sums[ROWS], biases[ROWS];
#pragma unroll
      for (u32 r = 0; r < ROWS; r++) {
        const u32 column = column_of(min(index(r), end - 1));
        rows[r] = (const uint4*)job.halves.at(column, 8 * lane), biases[r] = __ldg(job.biases + column), sums[r] = 0;
      }
#pragma unroll(ROWS == 1 ? 6 : 2)
      for (u32 slice = 0; slice < job.slices; slice++) {
        const float4* own = (const float4*)shared_chunks + 2 * GROUP * slice + lane;
        const float4 low = own[0], high = own[GROUP];
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
          const uint4 pairs = __ldg(rows[r] + slice * job.halves.rows * GROUP);
          const float2 a = from_half_pair(pairs.x), b = from_half_pair(pairs.y);
          const float2 c = from_half_pair(pairs.z), d = from_half_pair(pairs.w);
          sums[r] = fmaf(a.x, low.x, fmaf(a.y, low.y, fmaf(b.x, low.z, fmaf(b.y, low.w, sums[r]))));
          sums[r] = fmaf(c.x, high.x, fmaf(c.y, high.y, fmaf(d.x, high.z, fmaf(d.y, high.w, sums[r]))));
        }
      }
      u32 key;
#pragma unroll
      for (u32 r = 0; r < ROWS; r++) {
#pragma unroll
        for (u32 step = GROUP / 2; step; step /= 2) sums[r] += __shfl_xor_sync(FULL_WARP, sums[r], step);
        if (lane == r) key = ~ordered_key(fmaf(weight, biases[r], sums[r]));
      }
      if (lane < ROWS && index(lane) < end) put(index(lane), key);
#else
      if (index(0) >= end) continue;
      const RIGHT* row = job.values + u64(job.rows[column_of(index(0))]) * job.dim;
      // The formula has few loads in flight.
      for (u32 byte = 128 * lane; byte < job.dim * sizeof(RIGHT); byte += 128 * GROUP) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"((const u8*)row + byte));
      }
      const u32 key = ordered_key(distance(METRIC(), query, row)) >> 32;
      if (lane == 0) put(index(0), key);
#endif
    }
  }

  template <class M, class A, class B> __device__ double distance(M, const A* a, const B* b) const {
    return pair_distance<M, GROUP>(a, b, job.dim, job.p);
  }
  __device__ double distance(BitHamming, const u8* a, const u8* b) const {
    if (job.dim % 4) return pair_distance<BitHamming, GROUP>(a, b, job.dim, 0);
    u32 bits = 0;
#pragma unroll 4
    for (u32 k = threadIdx.x % GROUP; k < job.dim / 4; k += GROUP) bits += __popc(((const u32*)a)[k] ^ ((const u32*)b)[k]);
    return lanes_reduce<GROUP>(bits, [](u32 x, u32 y) { return x + y; });
  }

  // Claims and scores the columns on a board: until none are left, or for a helper until the walk ends.
  __device__ __noinline__ void block_serve(Board* board, bool is_helper) const {
    __shared__ u64 claim;
    const u32 share = blockDim.x / GROUP;
    u32 *columns = (u32*)(board + 1), *keys = columns + job.parents * DEGREE;
    while (true) {
      if (threadIdx.x == 0) {
        u64 work;
        do {
          work = *(volatile u64*)&board->work;
          if (u32(work) < work >> 32) work = atomicAdd(&board->work, share);
        } while (is_helper && u32(work) >= work >> 32);
        __threadfence();
        claim = work;
      }
      __syncthreads();
      const u32 first = claim, count = claim >> 32, end = min(first + share, count);
      if (count == NONE || first >= count) return;
      block_score<1>(first, end, [&](u32 i) { return __ldcg(columns + i); }, [&](u32 i, u32 key) { __stcg(keys + i, key); });
      __syncthreads();
      if (threadIdx.x == 0) __threadfence(), atomicAdd(&board->scored, end - first);
    }
  }
};

// Sorts any number of entries, as every comparison is ascending. A warp owns each run of 64.
__device__ inline void block_sort(u64* entries, u32 count) {
  for (u32 size = 2; size / 2 < count; size *= 2) {
    for (u32 gap = size / 2; gap; gap /= 2) {
      for (u32 t = threadIdx.x, low; (low = 2 * t - (t & gap - 1)) < count; t += blockDim.x) {
        const u32 high = 2 * gap == size ? low ^ size - 1 : low + gap;
        if (high >= count) continue;
        const u64 a = entries[low], b = entries[high];
        if (b < a) entries[low] = b, entries[high] = a;
      }
      if (gap > WARP || (gap == 1 && size > WARP)) __syncthreads();
      else __syncwarp();
    }
  }
  __syncthreads();
}

__shared__ u32 fresh_count, arrival_count;

// One query's tables. The whole block makes every call but `meet`. An entry is a key, a column, and in the
// lowest bit whether that has been a parent.
struct Walker {
  const Walking& job;
  u64 *list, *spare, *arrivals;
  // A slot of the table has a bit for each of 32 adjacent columns, as neighbours share clusters.
  u32 *tags, *bits, *fresh, *parents;
  u32 hidden, len;

  __device__ Walker(const Walking& job, u64* words, u32 hidden) : job(job), hidden(hidden), len(0) {
    list = words, spare = list + job.size, arrivals = spare + job.size;
    tags = (u32*)(arrivals + job.parents * DEGREE), bits = tags + job.slots, fresh = bits + job.slots;
    parents = fresh + job.parents * DEGREE;
  }

  enum Meeting { First, Again, Full };
  __device__ __forceinline__ Meeting meet(u32 column, u32 probes) {
    const u32 tag = column / 32, bit = 1u << column % 32;
    for (u32 slot = __umulhi(tag * 0x9e3779b1u, job.slots); probes--; slot = slot + 1 < job.slots ? slot + 1 : 0) {
      const u32 held = atomicCAS(tags + slot, NONE, tag);
      if (held == NONE || held == tag) return atomicOr(bits + slot, bit) & bit ? Again : First;
    }
    return Full;
  }

  // Forgets all but the list. A column that is not in it would fail again, so only time is lost.
  __device__ __forceinline__ void forget() {
    for (u32 slot = threadIdx.x; slot < job.slots; slot += blockDim.x) tags[slot] = NONE, bits[slot] = 0;
    if (threadIdx.x == 0) fresh_count = 0;
    __syncthreads();
    for (u32 i = threadIdx.x; i < len; i += blockDim.x) meet(u32(list[i]) >> 1, NONE);
    if (threadIdx.x == 0 && hidden != NONE) meet(hidden, NONE);
    __syncthreads();
  }

  // Lists as fresh those of `count` columns that have not been met, and returns how many.
  template <class C> __device__ __forceinline__ u32 admit(u32 count, C column_of) {
    if (threadIdx.x == 0) arrival_count = 0;
    for (u32 probes = MOST_PROBES;; probes = NONE) {
      bool is_full = false;
      for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        const u32 column = column_of(i);
        const Meeting meeting = column == NONE ? Again : meet(column, probes);
        if (meeting == First) fresh[atomicAdd(&fresh_count, 1)] = column;
        is_full |= meeting == Full;
      }
      if (!__syncthreads_or(is_full)) return fresh_count;
      forget();
    }
  }

  // Scores the fresh columns, and merges those that belong in the list into it.
  __device__ __forceinline__ void score(const Scorer& scorer, u32 count, Board* board) {
    const u64 last = len == job.size ? list[len - 1] : ~0ull;
    auto column_of = [&](u32 i) { return fresh[i]; };
    auto put = [&](u32 i, u32 key) {
      const u64 entry = u64(key) << 32 | fresh[i] << 1;
      if (entry < last) arrivals[atomicAdd(&arrival_count, 1)] = entry;
    };
    if (board && count > blockDim.x / GROUP * 2) {
      u32 *columns = (u32*)(board + 1), *keys = columns + job.parents * DEGREE;
      for (u32 i = threadIdx.x; i < count; i += blockDim.x) __stcg(columns + i, fresh[i]);
      __syncthreads();
      if (threadIdx.x == 0) atomicExch(&board->scored, 0), __threadfence(), atomicExch(&board->work, u64(count) << 32);
      scorer.block_serve(board, false);
      if (threadIdx.x == 0) {
        while (*(volatile u32*)&board->scored < count) {}
        __threadfence();
      }
      __syncthreads();
      for (u32 i = threadIdx.x; i < count; i += blockDim.x) put(i, __ldcg(keys + i));
    } else if (HALF && count > blockDim.x / GROUP) {
      scorer.block_score<HALF ? 4 : 1>(0, count, column_of, put);
    } else {
      scorer.block_score<1>(0, count, column_of, put);
    }
    __syncthreads();

    const u32 arrived = arrival_count;
    if (threadIdx.x == 0) fresh_count = 0;
    if (arrived == 0) return;
    block_sort(arrivals, arrived);
    for (u32 i = threadIdx.x; i < len + arrived; i += blockDim.x) {
      const u32 own = i < len ? i : i - len;
      const u64 entry = (i < len ? list : arrivals)[own], *others = i < len ? arrivals : list;
      const u32 place = own + partition_point(0u, i < len ? arrived : len, [&](u32 j) { return others[j] < entry; });
      if (place < job.size) spare[place] = entry;
    }
    u64* merged = spare;
    spare = list, list = merged, len = min(len + arrived, job.size);
    __syncthreads();
  }

  // Chooses the next parents, and returns how many.
  __device__ __forceinline__ u32 choose() {
    const u32 span = (len + blockDim.x - 1) / blockDim.x | 1, first = threadIdx.x * span, end = min(first + span, len);
    u32 waiting = 0, total;
    for (u32 i = first; i < end; i++) waiting += ~list[i] & 1;
    u32 place = block_exclusive_sum(waiting, total);
    for (u32 i = first; i < end && place < job.parents; i++) {
      if (!(list[i] & 1)) parents[place++] = u32(list[i]) >> 1, list[i] |= 1;
    }
    __syncthreads();
    return min(total, job.parents);
  }
};

// Leaves the start of each query's list as its candidates. One that has fewer than k eligible there has
// overflowed. Shared memory has the query, if halves are scored, and then the tables unless they are spilled.
extern "C" __global__ __launch_bounds__(512, 2) void walk(const __grid_constant__ Walking job, Candidates candidates) {
  const u32 query_chunks = HALF ? job.slices * SLICE / 4 : 0, owner = blockIdx.x / job.crew;
  for (u32 query = owner; query < candidates.slots; query += gridDim.x / job.crew) {
    const float norm = candidates.norms[query];
    if (!isfinite(norm)) continue;
    const Scorer scorer = {job, job.queries + u64(query) * job.dim, DOT ? norm : 1};
    Board* board = job.crew > 1 ? (Board*)(job.boards + u64(query) * job.board_words) : nullptr;
    __syncthreads();
    // Each lane's eight values of a slice lie in two chunks, GROUP apart, so that no bank is read twice.
    for (u32 chunk = threadIdx.x; chunk < query_chunks; chunk += blockDim.x) {
      const uint2 pairs = *(const uint2*)job.query_halves.at(query, chunk / (2 * GROUP) * SLICE + chunk % GROUP * 8 + chunk / GROUP % 2 * 4);
      const float2 low = from_half_pair(pairs.x), high = from_half_pair(pairs.y);
      ((float4*)shared_chunks)[chunk] = {low.x, low.y, high.x, high.y};
    }
    if (__syncthreads_or(board && threadIdx.x == 0 && atomicAdd(&board->arrivals, 1) > 0)) {
      scorer.block_serve(board, true);
      continue;
    }

    u64* words = SPILLED ? job.scratch + u64(owner) * job.scratch_words : (u64*)(shared_chunks + query_chunks);
    Walker walker(job, words, job.hidden ? job.hidden[query] : NONE);
    walker.forget();
    const u32 each = job.parents * DEGREE / job.depth;
    u32 fresh = walker.admit(each * job.depth, [&](u32 i) {
      const u32 list = job.probes[u64(query) * job.depth + i / each], column = job.starts[list] + i % each;
      return column < job.starts[list + 1] && job.rows[column] != NONE ? column : NONE;
    });
    while (true) {
      walker.score(scorer, fresh, board);
      const u32 parents = walker.choose();
      if (parents == 0) break;
      fresh = walker.admit(parents * DEGREE, [&](u32 i) { return __ldg(job.links + u64(walker.parents[i / DEGREE]) * DEGREE + i % DEGREE); });
    }
    if (board && threadIdx.x == 0) atomicExch(&board->work, u64(NONE) << 32);

    const u32 window = min(walker.len, candidates.capacity);
    u32 eligible = 0, total;
    for (u32 i = threadIdx.x; i < window; i += blockDim.x) {
      const u32 column = u32(walker.list[i]) >> 1;
      const bool is_hidden = job.masked && isnan(job.masked[column]);
      const float score = HALF ? from_ordered_key(~u32(walker.list[i] >> 32)) : INFINITE;
      candidates.of(query)[i] = {is_hidden ? NOT_A_NUMBER : score, column};
      eligible += !is_hidden;
    }
    block_exclusive_sum(eligible, total);
    if (threadIdx.x == 0) candidates.counts[query] = total < job.k ? candidates.capacity + 1 : window;
  }
}
