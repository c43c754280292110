// The steps of NN-Descent that never read a vector. Defined by the host: WARPS, and see `shape.cuh`.
#include "shape.cuh"

// A thread owns an edge, and enters its source for its target's team, unless the target knows it.
extern "C" __global__ void reverse(State state, u32 turn) {
  const u64 edge = grid_thread();
  if (edge >= u64(state.points) * state.width) return;
  const u32 source = edge / state.width, target = state.lists[edge], own = hash(source, state.salt);
  if (target == ABSENT || target % TURNS != turn) return;
  if ((state.summaries[u64(target) * SUMMARY + probe_word(own)] & probe_bits(own)) == probe_bits(own)) return;
  atomicMax(state.reverse + u64(target) * REVERSE + __umulhi(hash(own, target), REVERSE), (source ^ state.salt) * SCRAMBLE);
}

// A warp owns a point. It merges the inbox into the list, which holds none of those points, and then
// writes the summary.
extern "C" __global__ void merge(State state, const float* norms) {
  __shared__ u64 all_arrivals[WARPS][INBOX];
  __shared__ u32 all_words[WARPS][SUMMARY];
  const u64 point = grid_thread() / WARP;
  if (point >= state.points) return;
  u64 *arrivals = all_arrivals[warp_id()], *list = state.lists + point * state.width;
  u32* words = all_words[warp_id()];

  u32 count = 0;
  for (u32 slot = lane_id(); slot < INBOX; slot += WARP) {
    const u64 arrival = state.inboxes[point * INBOX + slot];
    const u32 filled = __ballot_sync(FULL_WARP, arrival != EMPTY);
    if (arrival != EMPTY) {
      state.inboxes[point * INBOX + slot] = EMPTY;
      arrivals[count + __popc(filled & ((1u << lane_id()) - 1))] = arrival;
    }
    count += __popc(filled);
  }
  for (u32 word = lane_id(); word < SUMMARY; word += WARP) words[word] = 0;
  __syncwarp();

  auto arrivals_before = [&](u64 key) {
    u32 before = 0;
    for (u32 i = 0; i < count; i++) before += arrivals[i] < key;
    return before;
  };
  auto note = [&](u32 other) {
    const u32 own = hash(other, state.salt);
    atomicOr(words + probe_word(own), probe_bits(own));
  };
  auto put = [&](u64 key, u32 rank, bool moved) {
    if (rank >= state.width) return;
    if (moved) list[rank] = key;
    if (key != EMPTY) note(key);
    if (rank == state.width - 1) words[0] = key == EMPTY ? 0x7f800000 : __float_as_uint(from_ordered_key(u32(key >> 32)));
  };
  u32 ranks[INBOX / WARP];
#pragma unroll
  for (u32 j = 0, i = lane_id(); j < INBOX / WARP; j++, i += WARP) {
    if (i >= count) continue;
    const u64 key = arrivals[i];
    ranks[j] = arrivals_before(key) + partition_point(0u, state.width, [&](u32 rank) { return list[rank] < key; });
  }
  // Entries only move back, so the last go first.
  for (int first = (state.width - 1) / WARP * WARP; first >= 0; first -= WARP) {
    const u32 rank = first + lane_id();
    const u64 key = rank < state.width ? list[rank] : EMPTY;
    const u32 shift = arrivals_before(key);
    __syncwarp();
    put(key, rank + shift, shift > 0);
  }
  __syncwarp();
#pragma unroll
  for (u32 j = 0, i = lane_id(); j < INBOX / WARP; j++, i += WARP) {
    if (i < count) put(arrivals[i], ranks[j], true);
  }
  if (lane_id() == 0) note(point), words[1] = __float_as_uint(norms[point]);
  __syncwarp();
  for (u32 word = lane_id(); word < SUMMARY; word += WARP) state.summaries[point * SUMMARY + word] = words[word];
}

// A thread owns a place of the wider lists.
extern "C" __global__ void widen(State state, const u64* narrow, u32 narrow_width) {
  const u64 point = grid_thread() / state.width, rank = grid_thread() % state.width;
  if (point < state.points) state.lists[grid_thread()] = rank < narrow_width ? narrow[point * narrow_width + rank] : EMPTY;
}
