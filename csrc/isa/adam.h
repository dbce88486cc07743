// Adam's direction between two applications of I − FᵀF to each row, while the row is in the cache.
#pragma once

#include "dots.h"
#include "update.h"

namespace lrsfn {
namespace {

constexpr int kPanelRows = 4, kFactorRows = kRegisters == 32 ? 4 : 2;

template <class S, class T>
void shrink_rows(T* panel, Index count, Rows<S> factor, Index width) {
  double overlaps[kPanelRows * kMaxRank];
  __builtin_memset(overlaps, 0, count * factor.count * sizeof(double));
  Prefetcher none;
  for (Index j = 0; j < factor.count; j += kFactorRows) {
    add_dots<T, kPanelRows, kFactorRows, false>(Rows<T>{panel, count, width}, 0, factor, j, width,
                                                overlaps, none);
  }
  for (Index k = 0; k < count * factor.count; ++k) overlaps[k] = -overlaps[k];
  for (Index i = 0; i < count; ++i) {
    add_combination(factor.data, factor.count, factor.stride, overlaps + i * factor.count, width,
                    panel + i * width);
  }
}

template <class T>
void adam_elements(const Adam& job, const Piece& piece, Index start, Index count) {
  T* __restrict x = static_cast<T*>(job.gradient) + start;
  T* __restrict first = static_cast<T*>(job.first) + start;
  T* __restrict second = static_cast<T*>(job.second) + start;
  const T fresh1 = 1 - job.beta1, fresh2 = 1 - job.beta2, eps = job.eps;
  const T unbias1 = piece.unbias_first, unbias2 = piece.unbias_second;
  for (Index k = 0; k < count; ++k) {
    const T mean = first[k] + fresh1 * (x[k] - first[k]);
    const T square = second[k] + fresh2 * (x[k] * x[k] - second[k]);
    first[k] = mean, second[k] = square;
    T root;
    if constexpr (sizeof(T) == 4) root = __builtin_sqrtf(square * unbias2);
    else root = __builtin_sqrt(square * unbias2);
    x[k] = -mean * unbias1 / (root + eps);
  }
}

// A panel of rows belongs to the range that holds its first element.
void adam(const Adam& job, Range range) {
  for (const Piece* piece = job.pieces; piece != job.pieces + job.piece_count; ++piece) {
    const Range own = piece->columns;
    const Index from = max(range.begin, own.begin), to = min(range.end, own.end);
    if (from >= to) continue;
    const Block factor = piece->factor;
    with_types(factor.type, [&](auto stored, auto arithmetic) {
      using S = decltype(stored);
      using T = decltype(arithmetic);
      if (factor.rows == 0) return adam_elements<T>(job, *piece, from, to - from);
      const Rows<S> rows{static_cast<const S*>(factor.data), factor.rows, factor.stride};
      const Index width = factor.columns, span = kPanelRows * width;
      for (Index at = own.begin + (from - own.begin + span - 1) / span * span; at < to; at += span) {
        const Index elements = min(span, own.end - at);
        T* panel = static_cast<T*>(job.gradient) + at;
        shrink_rows(panel, elements / width, rows, width);
        adam_elements<T>(job, *piece, at, elements);
        shrink_rows(panel, elements / width, rows, width);
      }
    });
  }
}

}  // namespace
}  // namespace lrsfn
