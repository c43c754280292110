// Hands each pair that one row's scan found to the other row; see `mutual.rs`.
#include "candidates.cuh"

// A warp owns a slot of a run, whose column is `first` + slot. If the run `gives`, the slot's candidates
// past the run get it as theirs. Then it takes what earlier runs gave it. `inboxes` has a slot for every column.
extern "C" __global__ void exchange(Candidates run, Candidates inboxes, const float* biases, u32 first, u32 gives) {
  const u64 slot = grid_thread() / WARP;
  if (slot >= run.slots) return;
  const u32 own = first + slot, found = run.counts[slot], given = inboxes.counts[own];
  for (u32 i = lane_id(); gives && i < found; i += WARP) {
    const Candidate candidate = run.of(slot)[i];
    if (candidate.column < first + run.slots) continue;
    const float score = candidate.score - biases[candidate.column] + biases[own];
    if (!(score >= inboxes.thresholds[candidate.column])) continue;
    const u32 place = atomicAdd(inboxes.counts + candidate.column, 1);
    if (place < inboxes.capacity) inboxes.of(candidate.column)[place] = {score, own};
  }
  const bool fits = given <= inboxes.capacity && found + given <= run.capacity;
  for (u32 i = lane_id(); fits && i < given; i += WARP) run.of(slot)[found + i] = inboxes.of(own)[i];
  __syncwarp();
  if (lane_id() == 0) run.counts[slot] = fits ? found + given : run.capacity + 1;
}
