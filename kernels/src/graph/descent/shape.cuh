// The lists of NN-Descent, and the hashes of `shape.rs`.
// Defined by the host: TEAM, SUMMARY, HEADER, INBOX, TURNS, SCRAMBLE, UNSCRAMBLE.
#pragma once
#include "select.cuh"

constexpr u64 EMPTY = ~0ull;
constexpr u32 ABSENT = ~0u;
constexpr u32 REVERSE = TEAM / 2;

__device__ inline u32 hash(u32 value, u32 salt) {
  u32 mixed = (value ^ salt) * SCRAMBLE;
  mixed = (mixed ^ mixed >> 15) * 0x85ebca77u;
  return mixed ^ mixed >> 13;
}
__device__ inline u32 probe_word(u32 hash) { return HEADER + ((hash >> 16) * (SUMMARY - HEADER) >> 16); }
__device__ inline u32 probe_bits(u32 hash) { return 1u << (hash & 31) | 1u << (hash >> 5 & 31); }

// The struct of `gpu.rs`. Each array has a run for each point.
struct State {
  u64 *lists, *inboxes;
  u32 *summaries, *reverse;
  u32 points, width, salt, padding;

  __device__ u32 neighbor(u32 point, u32 rank) const { return lists[u64(point) * width + rank]; }

  // Of the points that are proposed for one slot the nearest stays, in whatever order they come.
  __device__ void propose(u32 point, u32 other, float distance) const {
    atomicMin(inboxes + u64(point) * INBOX + (hash(other, salt) >> 10) % INBOX, u64(ordered_key(distance)) << 32 | other);
  }

  // Also clears the place of a reverse neighbour for the next round.
  __device__ u32 take_member(u32 point, u32 place) const {
    if (place == 0) return point;
    if (place >= TEAM - REVERSE) {
      u32& slot = reverse[u64(point) * REVERSE + place - (TEAM - REVERSE)];
      if (const u32 scrambled = slot) return slot = 0, scrambled * UNSCRAMBLE ^ salt;
    }
    const u32 dice = hash(hash(point, salt), place), first = (dice & 0xffff) * width >> 16;
    const u32 rank = width < TEAM ? place - 1 : ((place - 1) * width + first) / (TEAM - 1);
    if (rank < width && neighbor(point, rank) != ABSENT) return neighbor(point, rank);
    const u32 near = neighbor(point, first);
    return near == ABSENT ? __umulhi(dice * SCRAMBLE, points) : neighbor(near, (dice >> 16) * width >> 16);
  }
};
