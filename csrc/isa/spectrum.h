// Whitening, and the Rayleigh-Ritz problem fused with the Woodbury core.
#pragma once

#include "eigh.h"

namespace lrsfn {
namespace {

// Gram-Schmidt with complete pivoting, carried out on the Gram matrix. It is far cheaper than an
// eigendecomposition, and gives a permuted triangle, which halves the transform's arithmetic.
// Uses one matrix of scratch.
void whiten(Index n, const double* gram, double floor, double cutoff, double* whitener,
            double* scratch) {
  // A row holds its overlaps with the rows still to come, and in the columns of those already
  // taken, the multiples of them that have been added to it.
  double* table = scratch;
  const double peak = symmetrize(n, gram, table);
  fill(n * n, whitener, peak == peak ? 0 : peak);
  if (peak != peak) return;
  Index order[kMaxRank];
  for (Index i = 0; i < n; ++i) order[i] = i;
  for (Index k = 0; k < n; ++k) {
    Index best = k;
    for (Index i = k + 1; i < n; ++i) {
      if (table[order[i] * (n + 1)] > table[order[best] * (n + 1)]) best = i;
    }
    const Index taken = order[best];
    order[best] = order[k], order[k] = taken;
    const double* row = table + taken * n;
    double weight = 1;
    for (Index j = 0; j < k; ++j) weight += row[order[j]] * row[order[j]];
    if (cutoff >= 0 && row[taken] <= cutoff * weight) return;
    const double pivot = max(row[taken], floor * weight), stretch = 1 / __builtin_sqrt(pivot);
    for (Index j = 0; j < k; ++j) whitener[k * n + order[j]] = stretch * row[order[j]];
    whitener[k * n + taken] = stretch;
    // Once rounding has taken over, eliminating would only amplify it.
    const double ratio = row[taken] < pivot ? 0 : -1 / pivot;
    for (Index i = k + 1; i < n; ++i) {
      double* other = table + order[i] * n;
      const double factor = ratio * row[order[i]];
      add_multiple(n, factor, row, other);
      other[taken] = factor;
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
