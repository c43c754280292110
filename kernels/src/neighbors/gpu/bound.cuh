// The rounding bound of a scan. `../bound.rs` has the same formulas, and derives them.
#pragma once

struct Bound {
  double relative, absolute, sum;

  __device__ double drift(double norm) const { return 2 * (relative * norm + absolute); }
  __device__ double reach(double norm, double score) const {
    const double squared = (norm * norm * (1 + 3 * sum) - 2 * score) / (1 - 2 * sum);
    return (1 + relative) * sqrt(fmax(squared, 0.0)) + drift(norm);
  }
  __device__ double floor(double norm, double reach) const {
    const double rounded = (reach + drift(norm)) / (1 - relative);
    return 0.5 * (norm * norm * (1 - 3 * sum) - rounded * rounded * (1 + 2 * sum));
  }
  __device__ double slack(double norm) const { return (2 * relative + sum) * norm + 2 * absolute; }
};
