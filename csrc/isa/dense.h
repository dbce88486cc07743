// Row operations on small row-major float64 matrices.
#pragma once

#include "simd.h"

namespace lrsfn {
namespace {

LRSFN_INLINE void fill(Index n, double* x, double value) {
  for (Index k = 0; k < n; ++k) x[k] = value;
}

LRSFN_INLINE void copy(Index n, const double* from, double* to) {
  __builtin_memcpy(to, from, n * sizeof(double));
}

LRSFN_INLINE void add_multiple(Index n, double factor, const double* __restrict x, double* __restrict y) {
  for (Index k = 0; k < n; ++k) y[k] += factor * x[k];
}

LRSFN_INLINE double dot(Index n, const double* x, const double* y) {
  Vector<double> total = {};
  Index k = 0;
  for (; k + kLanes<double> <= n; k += kLanes<double>) total += load(x + k) * load(y + k);
  double sum = sum_lanes<double>(total);
  for (; k < n; ++k) sum += x[k] * y[k];
  return sum;
}

void set_identity(Index n, double* matrix) {
  fill(n * n, matrix, 0);
  for (Index i = 0; i < n; ++i) matrix[i * n + i] = 1;
}

void transpose(Index n, const double* from, double* to) {
  for (Index i = 0; i < n; ++i) {
    for (Index j = 0; j < n; ++j) to[j * n + i] = from[i * n + j];
  }
}

// Mirrors the lower triangle. Returns its largest magnitude, or NaN if any of it is not finite.
double symmetrize(Index n, const double* lower, double* full) {
  double peak = 0, poison = 0;
  for (Index i = 0; i < n; ++i) {
    for (Index j = 0; j <= i; ++j) {
      const double value = full[i * n + j] = full[j * n + i] = lower[i * n + j];
      peak = max(peak, __builtin_fabs(value));
      poison += value - value;
    }
  }
  return peak + poison;
}

void multiply(Index n, const double* left, const double* right, double* __restrict product) {
  fill(n * n, product, 0);
  for (Index i = 0; i < n; ++i) {
    const double* weights = left + i * n;
    Index j = 0;
    for (; j + 4 <= n; j += 4) {
      for (Index k = 0; k < n; ++k) {
        double total = product[i * n + k];
        LRSFN_UNROLL for (int u = 0; u < 4; ++u) total += weights[j + u] * right[(j + u) * n + k];
        product[i * n + k] = total;
      }
    }
    for (; j < n; ++j) add_multiple(n, weights[j], right + j * n, product + i * n);
  }
}

}  // namespace
}  // namespace lrsfn
