// Which lists of columns the queries probe, and where their scores go.
//
// A *pair* is a query and one of its probes, numbered query * depth + probe. It has room for `tiles`
// tiles of scores. In each tile, the 64 scores that one thread of the product holds make a *group*. A
// group is stored as its best score and, in 16 bits each, how far below that every score lies.
#pragma once
#include "common.cuh"

constexpr u32 TILE_GROUPS = 4, GROUP_PIECES = 8, PIECE_SCORES = 8, PIECE_COLUMNS = TILE_GROUPS * PIECE_SCORES;

struct Lists {
  // The first column of each list, a multiple of 8, and then the end.
  const u32* starts;
  // The list of each pair. Null if every query probes the first `depth` lists.
  const u32* probes;
  // Each group's best score, and that less what may be owed to slack. NaN if the group has no row.
  float2* bests;
  // Null if the columns are to be measured unscored.
  uint4* pieces;
  u32 queries, depth, tiles, unused;

  __device__ u32 list(u32 pair) const { return probes ? probes[pair] : pair % depth; }
  __device__ float2* best(u64 tile) const { return bests + tile * TILE_GROUPS; }
  __device__ uint4* piece(u64 tile, u32 index) const { return pieces + (tile * GROUP_PIECES + index) * TILE_GROUPS; }
};

// Up to a tile's rows of pairs that probe one list.
struct alignas(16) Bundle {
  u32 first_column, end_column, pairs, unused;
};

// The pairs by list. Bundle `b` has its pairs at `pairs + b * TILE_ROWS`.
struct Bundles {
  Bundle* bundles;
  u32* pairs;
  u32* count;
};
