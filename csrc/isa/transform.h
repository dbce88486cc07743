// block ← matrix · diag(scales) · block in place, with the next Gram matrix in the same pass.
#pragma once

#include "dots.h"

namespace lrsfn {
namespace {

constexpr int kStripRows = kRegisters == 32 ? 5 : 4, kStripVectors = kRegisters == 32 ? 4 : 3;

// A strip is copied out first, so its rows can be overwritten in any order.
template <class S, class T>
void transform_strip(Block block, S* strip, Index width, Staircase stairs, const double* scales,
                     T* packed, Prefetcher& next_tile) {
  constexpr Index kWidth = kStripVectors * kLanes<T>;
  auto copy = [width](auto* __restrict to, const auto* __restrict from, auto convert) {
    if (width == kWidth) {
      for (Index k = 0; k < kWidth; ++k) to[k] = convert(from[k]);
    } else {
      for (Index k = 0; k < width; ++k) to[k] = convert(from[k]);
    }
  };
  if (width < kWidth) __builtin_memset(packed, 0, block.rows * kWidth * sizeof(T));
  for (Index j = 0; j < block.rows; ++j) {
    const T scale = scales[stairs.sources[j]];
    copy(packed + j * kWidth, strip + stairs.sources[j] * block.stride, [=](S x) { return x * scale; });
  }

  const Rows<T> matrix{static_cast<const T*>(stairs.matrix), block.rows, block.rows};
  Prefetcher ahead = next_tile;
  for (Index i0 = 0; i0 < block.rows; i0 += kStripRows) {
    const T* weights[kStripRows];
    LRSFN_UNROLL for (int i = 0; i < kStripRows; ++i) weights[i] = matrix[i0 + i];
    Vector<T> total[kStripRows][kStripVectors] = {};
    const Index used = stairs.widths[min(i0 + kStripRows, block.rows) - 1];
    for (Index j = 0; j < used; ++j) {
      ahead.step();
      Vector<T> x[kStripVectors];
      LRSFN_UNROLL for (int v = 0; v < kStripVectors; ++v) x[v] = load(packed + j * kWidth + v * kLanes<T>);
      LRSFN_UNROLL for (int i = 0; i < kStripRows; ++i) {
        LRSFN_UNROLL for (int v = 0; v < kStripVectors; ++v) total[i][v] += weights[i][j] * x[v];
      }
    }
    LRSFN_UNROLL for (int i = 0; i < kStripRows; ++i) {
      if (i0 + i >= block.rows) continue;
      T row[kWidth];
      LRSFN_UNROLL for (int v = 0; v < kStripVectors; ++v) store(row + v * kLanes<T>, total[i][v]);
      copy(strip + (i0 + i) * block.stride, row, [](T x) { return S(x); });
    }
  }
  next_tile = ahead;
}

void transform(Block block, Range range, Staircase stairs, const double* scales, double* sums,
               void* scratch) {
  with_types(block.type, [&](auto stored, auto arithmetic) {
    using S = decltype(stored);
    using T = decltype(arithmetic);
    constexpr Index kWidth = kStripVectors * kLanes<T>;
    const Index tile = tile_width<T>(block.rows) / kWidth * kWidth;
    for (Index start = range.begin; start < range.end; start += tile) {
      S* first = static_cast<S*>(block.data) + start;
      const Index width = min(tile, range.end - start);
      Prefetcher next(first + width, block.rows, min(tile, range.end - start - width), block.stride);
      for (Index k = 0; k < width; k += kWidth) {
        transform_strip(block, first + k, min(kWidth, width - k), stairs, scales,
                        static_cast<T*>(scratch), next);
      }
      add_gram<T>(Rows<S>{first, block.rows, block.stride}, width, sums, next);
    }
  });
}

}  // namespace
}  // namespace lrsfn
