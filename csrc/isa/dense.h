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

// Four rows and two vectors of the product stay in registers. A last tile that would overhang is
// moved back instead, and repeats some of its neighbour's work.
void multiply(Index n, const double* left, const double* right, double* __restrict product) {
  constexpr Index kRows = 4, kHalf = kLanes<double>, kColumns = 2 * kHalf;
  if (n < kColumns) {
    fill(n * n, product, 0);
    for (Index i = 0; i < n; ++i) {
      for (Index j = 0; j < n; ++j) add_multiple(n, left[i * n + j], right + j * n, product + i * n);
    }
    return;
  }
  for (Index column = 0; column < n; column += kColumns) {
    for (Index row = 0; row < n; row += kRows) {
      const Index i = min(row, n - kRows), k = min(column, n - kColumns);
      Vector<double> total[kRows][2] = {};
      for (Index j = 0; j < n; ++j) {
        const Vector<double> low = load(right + j * n + k), high = load(right + j * n + k + kHalf);
        LRSFN_UNROLL for (int u = 0; u < kRows; ++u) {
          total[u][0] += left[(i + u) * n + j] * low;
          total[u][1] += left[(i + u) * n + j] * high;
        }
      }
      LRSFN_UNROLL for (int u = 0; u < kRows; ++u) {
        store(product + (i + u) * n + k, total[u][0]);
        store(product + (i + u) * n + k + kHalf, total[u][1]);
      }
    }
  }
}

}  // namespace
}  // namespace lrsfn
