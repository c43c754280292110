// Maps vectors to the words of a tile operand. Defined by the host: METRIC, ELEMENT, WORD.
#include "tile.cuh"

// Four lanes own a vector, so a warp writes whole 32-byte sectors of eight adjacent rows. The grid
// covers the padding too. `picks`, unless it is null, lists the rows of `values` to take.
extern "C" __global__ void prepare(const ELEMENT* values, const u32* picks, u32 rows, TileOperand<WORD> to) {
  // Loading several words before storing any keeps that many reads in flight.
  constexpr int LANES = 4, BATCH = 8;
  const u64 row = grid_thread() / LANES;
  const Vector<ELEMENT, LANES> vector = {values + (picks && row < rows ? picks[row] : row) * to.dim, to.dim};
  const Stats stats = row < rows ? METRIC::stats(vector) : Stats();
  const u32 used = row < rows ? METRIC::words(to.dim) : 0;
  for (u32 first = threadIdx.x % LANES; first < to.words; first += LANES * BATCH) {
    WORD words[BATCH];
#pragma unroll
    for (u32 i = 0, k = first; i < BATCH; i++, k += LANES) words[i] = k < used ? METRIC::embed(vector, k, stats) : 0;
#pragma unroll
    for (u32 i = 0, k = first; i < BATCH; i++, k += LANES) {
      if (k < to.words) *to.at(row, k) = words[i];
    }
  }
}
