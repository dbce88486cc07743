// Symmetric eigendecomposition: Householder reduction, then implicit QR with Wilkinson's shift.
#pragma once

#include "dense.h"

namespace lrsfn {
namespace {

// Relative to the matrix's largest entry, anything smaller is zero; its square is still normal.
constexpr double kNegligible = 1e-100;

// Destroys `a`, and leaves `basis` with basis · a · basisᵀ = tridiag(off, diagonal, off).
void tridiagonalize(Index n, double* a, double* diagonal, double* off, double* basis) {
  double strength[kMaxRank], w[kMaxRank];
  for (Index k = 0; k < n; ++k) {
    diagonal[k] = a[k * n + k];
    const Index m = n - k - 1;
    double* v = a + k * n + k + 1;  // the reflector I − strength · v vᵀ replaces this row
    const double norm = __builtin_sqrt(dot(m, v, v));
    off[k] = strength[k] = 0;
    if (norm < kNegligible) continue;
    off[k] = -__builtin_copysign(norm, v[0]);
    v[0] -= off[k];
    strength[k] = -1 / (off[k] * v[0]);
    double* rest = v + n;
    fill(m, w, 0);
    for (Index i = 0; i < m; ++i) add_multiple(m, strength[k] * v[i], rest + i * n, w);
    add_multiple(m, -0.5 * strength[k] * dot(m, v, w), v, w);
    for (Index i = 0; i < m; ++i) {
      double* __restrict row = rest + i * n;
      const double vi = v[i], wi = w[i];
      for (Index j = 0; j < m; ++j) row[j] -= vi * w[j] + wi * v[j];
    }
  }
  set_identity(n, basis);
  for (Index k = n - 2; k >= 0; --k) {
    const Index m = n - k - 1;
    const double* v = a + k * n + k + 1;
    for (Index i = k + 1; i < n; ++i) w[i] = dot(m, basis + i * n + k + 1, v);
    for (Index i = k + 1; i < n; ++i) add_multiple(m, -strength[k] * w[i], v, basis + i * n + k + 1);
  }
}

// One bulge chase from `first` to `last`, with each rotation applied to the rows of `basis`.
void qr_sweep(Index n, Index first, Index last, double* diagonal, double* off, double* basis) {
  const double half_gap = (diagonal[last - 1] - diagonal[last]) / 2;
  const double coupling = off[last - 1] * off[last - 1];
  const double radius = __builtin_sqrt(half_gap * half_gap + coupling);
  const double shift = diagonal[last] - coupling / (half_gap + __builtin_copysign(radius, half_gap));
  double x = diagonal[first] - shift, bulge = off[first];
  for (Index k = first; k < last; ++k) {
    double length = __builtin_sqrt(x * x + bulge * bulge);
    if (length < kNegligible) length = __builtin_hypot(x, bulge);
    const double c = length > 0 ? x / length : 1, s = length > 0 ? bulge / length : 0;
    if (k > first) off[k - 1] = length;
    const double mixed = s * (diagonal[k + 1] - diagonal[k]) + 2 * c * off[k];
    diagonal[k] += s * mixed;
    diagonal[k + 1] -= s * mixed;
    x = off[k] = c * mixed - off[k];
    bulge = s * off[k + 1];
    off[k + 1] *= c;
    double *__restrict upper = basis + k * n, *__restrict lower = upper + n;
    for (Index j = 0; j < n; ++j) {
      const double u = upper[j], l = lower[j];
      upper[j] = c * u + s * l;
      lower[j] = c * l - s * u;
    }
  }
}

// Uses two matrices of scratch. `small` may be `vectors`.
void eigh(Index n, const double* small, double* values, double* vectors, double* scratch) {
  double *a = scratch, *basis = scratch + n * n, diagonal[kMaxRank], off[kMaxRank];
  const double peak = symmetrize(n, small, a), unit = peak > 0 ? peak : 1;
  auto fail = [&] { fill(n, values, __builtin_nan("")), fill(n * n, vectors, __builtin_nan("")); };
  if (peak != peak) return fail();
  for (Index k = 0; k < n * n; ++k) a[k] /= unit;
  tridiagonalize(n, a, diagonal, off, basis);

  auto is_coupled = [&](Index k) {
    const double neighbours = __builtin_fabs(diagonal[k]) + __builtin_fabs(diagonal[k + 1]);
    // The absolute term ends the iteration in a cluster of rounding noise around zero.
    return __builtin_fabs(off[k]) > 0x1p-53 * neighbours + 0x1p-106;
  };
  for (Index last = n - 1, sweeps_left = 60 * n; last > 0;) {
    Index first = last;
    while (first > 0 && is_coupled(first - 1)) --first;
    if (first > 0) off[first - 1] = 0;
    if (first == last) --last;
    else if (sweeps_left-- == 0) return fail();
    else qr_sweep(n, first, last, diagonal, off, basis);
  }

  for (Index i = 0; i < n; ++i) {
    Index place = 0;
    for (Index j = 0; j < n; ++j) {
      const double mine = __builtin_fabs(diagonal[i]), other = __builtin_fabs(diagonal[j]);
      place += other > mine || (other == mine && j < i);
    }
    values[place] = diagonal[i] * unit;
    copy(n, basis + i * n, vectors + place * n);
  }
}

}  // namespace
}  // namespace lrsfn
