// Whitening, and the Rayleigh-Ritz problem fused with the Woodbury core.
#pragma once

#include "eigh.h"

namespace lrsfn {
namespace {

// Gram-Schmidt with complete pivoting, carried out on the Gram matrix. It is far cheaper than an
// eigendecomposition, and gives a permuted triangle, which halves the transform's arithmetic.
// Uses two matrices of scratch.
void whiten(Index n, const double* gram, double floor, double cutoff, double* whitener,
            double* scratch) {
  double *remainder = scratch, *combinations = scratch + n * n;
  const double peak = symmetrize(n, gram, remainder);
  fill(n * n, whitener, peak == peak ? 0 : peak);
  if (peak != peak) return;
  set_identity(n, combinations);
  Index unused[kMaxRank];
  for (Index i = 0; i < n; ++i) unused[i] = i;
  for (Index left = n; left > 0; --left) {
    Index best = 0;
    for (Index i = 1; i < left; ++i) {
      if (remainder[unused[i] * (n + 1)] > remainder[unused[best] * (n + 1)]) best = i;
    }
    const Index row = unused[best];
    unused[best] = unused[left - 1];
    const double *overlaps = remainder + row * n, *combination = combinations + row * n;
    const double weight = dot(n, combination, combination);
    if (cutoff >= 0 && overlaps[row] <= cutoff * weight) return;
    const double pivot = max(overlaps[row], floor * weight);
    add_multiple(n, 1 / __builtin_sqrt(pivot), combination, whitener + (n - left) * n);
    // Once rounding has taken over, eliminating would only amplify it.
    if (overlaps[row] < pivot) continue;
    for (Index i = 0; i < left - 1; ++i) {
      const double factor = -overlaps[unused[i]] / pivot;
      add_multiple(n, factor, overlaps, remainder + unused[i] * n);
      add_multiple(n, factor, combination, combinations + unused[i] * n);
    }
  }
}

void spectrum(Index n, const double* gram, const double* compressed, const double* rule,
              double null_direction, bool complete, double* values, double* rotation, double* core,
              double* damping_and_complement, double* scratch) {
  double *first = scratch, *second = scratch + n * n, *whitener = scratch + 2 * n * n;
  whiten(n, gram, null_direction, null_direction, whitener, scratch);
  symmetrize(n, compressed, first);
  multiply(n, whitener, first, second);
  transpose(n, second, first);
  multiply(n, whitener, first, core);
  eigh(n, core, values, core, scratch);
  multiply(n, core, whitener, rotation);

  const double damping = max(
      rule[0], max(rule[1] * __builtin_fabs(values[n - 1]), rule[2] * __builtin_fabs(values[0])));
  damping_and_complement[0] = damping;
  damping_and_complement[1] = complete ? 0 : 1 / damping;
  fill(n * n, first, 0);
  for (Index i = 0; i < n; ++i) {
    const double size = __builtin_fabs(values[i]);
    const double gain = complete ? 1 / (size + damping) : -size / (size + damping) / damping;
    add_multiple(n, gain, rotation + i * n, first + i * n);
  }
  transpose(n, rotation, second);
  multiply(n, second, first, core);
}

}  // namespace
}  // namespace lrsfn
