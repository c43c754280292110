// Measures lists of rows in double precision, and keeps the best of each.
// Defined by the host: METRIC, LEFT, RIGHT, ROW_LANES.
#include "candidates.cuh"
#include "metrics.cuh"
#include "select.cuh"

// The key is the `ordered_key` of the distance.
struct alignas(16) Match {
  u64 key, row;
};

// The rows, or the candidates, [first, first + count) for one query, and where their scratch starts.
struct List {
  double limit;
  u32 query, first, count, scratch;
};

struct Measuring {
  const LEFT* queries;
  const RIGHT* rows;
  const u8* valid;
  // Both null if the lists are runs of rows.
  const Candidate* entries;
  const u32* picks;
  double p;
  // The number of `rows`' first row in the whole base.
  u64 first_row;
  u32 dim, k;
};

// A block owns a list. It appends the matches within the limit to `matches`, in any order: all of
// them if there are at most `most`, and else the k best. `spans[0].x` counts what all blocks wrote,
// and each list's start and length follow it.
extern "C" __global__ void measure(Measuring job, const List* lists, u32 most, Match* scratch, Match* matches,
                                   uint2* spans) {
  __shared__ u32 within, next;
  const List list = lists[blockIdx.x];
  const LEFT* query = job.queries + u64(list.query) * job.dim;
  scratch += list.scratch;
  if (threadIdx.x == 0) within = 0;
  __syncthreads();

  // Each lane looks up a row; its group of lanes then measures those rows in turn.
  const u32 groups = blockDim.x / ROW_LANES, lane = threadIdx.x % ROW_LANES;
  const u32 group_mask = FULL_WARP >> (WARP - ROW_LANES) << (lane_id() & -ROW_LANES);
  for (u32 start = threadIdx.x / ROW_LANES; start < list.count; start += blockDim.x) {
    const u32 own = start + lane * groups;
    u32 row = ~0u;
    if (own < list.count) {
      row = job.entries ? job.picks[job.entries[u64(list.first) + own].column] : list.first + own;
      if (!job.entries && !job.valid[row]) row = ~0u;
    }
    double own_distance = NOT_A_NUMBER;
    for (u32 turn = 0; turn < ROW_LANES && start + turn * groups < list.count; turn++) {
      const u32 shared_row = __shfl_sync(group_mask, row, turn, ROW_LANES);
      if (shared_row == ~0u) continue;
      const double distance = pair_distance<METRIC, ROW_LANES>(query, job.rows + u64(shared_row) * job.dim, job.dim, job.p);
      if (turn == lane) own_distance = distance;
    }
    if (own_distance <= list.limit) scratch[atomicAdd(&within, 1)] = {ordered_key(own_distance), row};
  }
  __syncthreads();

  const u32 count = within;
  u64 last_key = ~0ull;
  u32 last_row = ~0u;
  auto key = [&](u32 i) { return scratch[i].key; };
  if (count > most) {
    const Selected<u64> kth = block_select<u64>(count, job.k, key);
    last_key = kth.key;
    auto tied_row = [&](u32 i) { return key(i) == last_key ? u32(scratch[i].row) : ~0u; };
    if (kth.equal > kth.wanted) last_row = block_select<u32>(count, kth.wanted, tied_row).key;
  }
  if (threadIdx.x == 0) {
    const u32 kept = count > most ? job.k : count;
    next = atomicAdd(&spans[0].x, kept);
    spans[1 + blockIdx.x] = {next, kept};
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
    if (key(i) < last_key || (key(i) == last_key && scratch[i].row <= last_row)) {
      matches[atomicAdd(&next, 1)] = {key(i), job.first_row + scratch[i].row};
    }
  }
}
