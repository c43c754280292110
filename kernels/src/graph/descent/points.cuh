// The points of NN-Descent: their rows as given, and the images that teams compare.
// Defined by the host: METRIC, ELEMENT, WORD, IS_PRODUCT, DOT, HALF.
#pragma once
#include "metrics.cuh"

// The struct of `gpu.rs`. An image is `chunks` times 16 bytes, an even number, padded with zeros.
struct Points {
  const ELEMENT* values;
  const u32* picks;
  uint4* images;
  double p;
  u32 dim, chunks;

  __device__ const ELEMENT* row(u32 point) const { return values + u64(picks[point]) * dim; }
};
