// Copies picked rows of a table. Defined by the host: WORD.
#include "common.cuh"

extern "C" __global__ void gather(const WORD* table, const u32* picks, u64 row_words, u64 words, WORD* to) {
  for (u64 word = grid_thread(); word < words; word += grid_threads()) {
    to[word] = table[picks[word / row_words] * row_words + word % row_words];
  }
}
