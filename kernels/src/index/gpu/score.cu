// Scores the lists that each query probes, on tensor cores. Queries that probe the same list are
// gathered into one tile, so they share its reading. Defined by the host: DOT.
#define GATHER
#include "lists.cuh"
#include "pair.cuh"
#include "product.cuh"

// A strip is a bundle. Without a table of them, each pair is a bundle by itself, unless all queries probe alike.
struct Scorer {
  Lists lists;
  Bundles table;
  const float *biases, *norms;
  u32 pair[2], end_column, done;
  float weight[2];
  float2 bias[32];

  __device__ u32 row_tiles() const { return (lists.queries + TILE_ROWS - 1) / TILE_ROWS; }
  __device__ u32 count() const {
    return table.bundles ? *table.count : lists.depth * (lists.probes ? lists.queries : row_tiles());
  }
  __device__ Bundle bundle(u32 index) const {
    if (table.bundles) return table.bundles[index];
    const u32 list = lists.probes ? lists.probes[index] : index / row_tiles();
    return {lists.starts[list], lists.starts[list + 1]};
  }
  __device__ u32 pair_of(u32 row) const {
    const u32 index = row / TILE_ROWS, own = row % TILE_ROWS;
    if (table.bundles) {
      const u32 pair = table.pairs[row];
      return own < table.bundles[index].pairs ? pair : NO_ROW;
    }
    if (lists.probes) return own == 0 ? index : NO_ROW;
    const u32 query = index % row_tiles() * TILE_ROWS + own;
    return query < lists.queries ? query * lists.depth + index / row_tiles() : NO_ROW;
  }

  __device__ Strip strip(u32 index) const {
    const Bundle own = bundle(index);
    return {index * TILE_ROWS, own.first_column, (own.end_column - own.first_column + TILE_COLUMNS - 1) / TILE_COLUMNS};
  }
  __device__ u32 source(u32 row) const {
    const u32 pair = pair_of(row);
    return pair == NO_ROW ? NO_ROW : pair / lists.depth;
  }

  __device__ __forceinline__ void begin(u32 row) {
    end_column = bundle(row / TILE_ROWS).end_column, done = 0;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      pair[r] = pair_of(row + 8 * r);
      weight[r] = DOT && pair[r] != NO_ROW ? norms[pair[r] / lists.depth] : 1;
    }
  }

  __device__ __forceinline__ void load(u32 column) {
    const float2 none = {NOT_A_NUMBER, NOT_A_NUMBER};
#pragma unroll
    for (int j = 0; j < 32; j++) bias[j] = column + 8 * j < end_column ? *(const float2*)(biases + column + 8 * j) : none;
  }

  __device__ __forceinline__ void tile(u32 column, float (&sums)[128]) {
    float slack = 0;
#pragma unroll
    for (int j = 0; DOT && j < 32; j++) slack = fmaxf(slack, fmaxf(bias[j].x, bias[j].y));
#pragma unroll
    for (int r = 0; r < 2; r++) {
      if (pair[r] == NO_ROW) continue;
      auto score = [&](int i) {
        return fmaf(DOT ? weight[r] : 1, i % 2 ? bias[i / 2].y : bias[i / 2].x, sums[i / 2 * 4 + 2 * r + i % 2]);
      };
      float bests[4] = {score(0), score(1), score(2), score(3)};
#pragma unroll
      for (int i = 4; i < 64; i++) bests[i % 4] = fmaxf(bests[i % 4], score(i));
      const float best = fmaxf(fmaxf(bests[0], bests[1]), fmaxf(bests[2], bests[3]));
      const u64 tile = u64(pair[r]) * lists.tiles + done;
      const float assured = best == INFINITE ? -INFINITE : DOT ? __fmaf_rd(-2 * weight[r], slack, best) : best;
      lists.best(tile)[threadIdx.x % TILE_GROUPS] = {best, assured};
      // The upper halves of two floats, which truncates them.
      auto gaps = [&](int i) {
        return __byte_perm(__float_as_uint(best - score(i)), __float_as_uint(best - score(i + 1)), 0x7632);
      };
#pragma unroll
      for (int piece = 0; piece < GROUP_PIECES; piece++) {
        const int i = piece * PIECE_SCORES;
        if (column + piece * PIECE_COLUMNS >= end_column) break;
        lists.piece(tile, piece)[threadIdx.x % TILE_GROUPS] = {gaps(i), gaps(i + 2), gaps(i + 4), gaps(i + 6)};
      }
    }
    done++;
  }

  __device__ __forceinline__ void end() {
#pragma unroll
    for (int r = 0; r < 2; r++) {
#pragma unroll 1
      for (u32 tile = done; pair[r] != NO_ROW && tile < lists.tiles; tile++) {
        lists.best(u64(pair[r]) * lists.tiles + tile)[threadIdx.x % TILE_GROUPS] = {NOT_A_NUMBER, NOT_A_NUMBER};
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(PRODUCT_THREADS, 1) void score(Halves queries, Halves rows, u32 slices,
                                                                       Lists lists, Bundles table, const float* biases,
                                                                       const float* norms) {
  Scorer scorer = {lists, table, biases, norms};
  grid_product(queries, rows, slices, scorer.count(), scorer);
}
