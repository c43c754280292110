// The objectives of loss.rs. Each calls `emit(class, gradient, hessian)` for one row, whose scores
// are `stride` apart.
#pragma once

// e^x in steps that round alike on both devices.
__device__ inline double shared_exp(double x) {
  constexpr double ROUNDER = 3ull << 51;
  x = min(max(x, -700.0), 700.0);
  double shifted = x * 1.4426950408889634 + ROUNDER, rest = x - (shifted - ROUNDER) * 0.6931471805599453, sum = 1;
#pragma unroll
  for (int term = 10; term; term--) sum = 1 + sum * (rest * (1.0 / term));
  return sum * __longlong_as_double((__double_as_longlong(shifted) + 1023) << 52);
}

template <class Emit> __device__ void regression(double label, const double* scores, u64, u32, Emit emit) {
  emit(0, *scores - label, 1.0);
}

template <class Emit> __device__ void binary(double label, const double* scores, u64, u32, Emit emit) {
  double p = 1 / (1 + shared_exp(-*scores));
  emit(0, p - label, p * (1 - p));
}

template <class Emit> __device__ void multiclass(double label, const double* scores, u64 stride, u32 classes, Emit emit) {
  double top = *scores, sum = 0, factor = double(classes) / (classes - 1);
  for (u32 c = 1; c < classes; c++) top = max(top, scores[c * stride]);
  for (u32 c = 0; c < classes; c++) sum += shared_exp(scores[c * stride] - top);
  for (u32 c = 0; c < classes; c++) {
    double p = shared_exp(scores[c * stride] - top) / sum;
    emit(c, p - (label == c), factor * p * (1 - p));
  }
}
