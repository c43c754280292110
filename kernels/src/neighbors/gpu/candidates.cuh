// What a scan keeps for each of its queries, which it numbers by slot.
#pragma once
#include "pair.cuh"

// Higher scores are nearer. Infinity means that the score is unknown.
struct alignas(8) Candidate {
  float score;
  u32 column;
};

struct Candidates {
  Candidate* entries;
  // A count goes on past the capacity. The query has then overflowed, and is searched again.
  u32* counts;
  // A row is a candidate if its score is at least this. None is at least NaN.
  float* thresholds;
  // The N of the bound.
  float* norms;
  u32 capacity, slots;

  __device__ Candidate* of(u32 slot) const { return entries + u64(slot) * capacity; }
};
