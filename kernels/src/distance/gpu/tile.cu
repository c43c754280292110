// Maps vectors to the words of a tile operand. Defined by the host: METRIC, ELEMENT, WORD.
#include "tile.cuh"

// Four lanes own a vector, so a warp writes whole 32-byte sectors of eight adjacent rows. The grid
// covers the padding too. `picks`, unless it is null, lists the rows of `values` to take.
extern "C" __global__ void prepare(const ELEMENT* values, const u32* picks, u32 rows, TileOperand<WORD> to) {
  constexpr int LANES = 4;
  const u64 row = grid_thread() / LANES;
  u32 k = threadIdx.x % LANES;
  if (row < rows) {
    const Vector<ELEMENT, LANES> vector = {values + (picks ? picks[row] : row) * to.dim, to.dim};
    const Stats stats = METRIC::stats(vector);
    for (; k < METRIC::words(to.dim); k += LANES) *to.at(row, k) = METRIC::embed(vector, k, stats);
  }
  for (; k < to.words; k += LANES) *to.at(row, k) = 0;
}
