// Inner products of rows: Gram matrices and projections. Sums within a tile have the arithmetic
// type, and tiles are added in float64.
#pragma once

#include "simd.h"

namespace lrsfn {
namespace {

// The square of accumulators that leaves room for its operands in the registers.
constexpr int kDotRows = kRegisters == 32 ? 5 : 3;

template <class S>
struct Rows {
  const S* data;
  Index count, stride;
  // Rows past the end repeat the last one; their sums are computed and thrown away.
  LRSFN_INLINE const S* operator[](Index row) const { return data + min(row, count - 1) * stride; }
};

template <class T, int M, int N, bool kDiagonal, class A, class B>
void add_dots(Rows<A> left, Index i0, Rows<B> right, Index j0, Index width, double* sums,
              Prefetcher& next_tile) {
  const A* a[M];
  const B* b[N];
  LRSFN_UNROLL for (int i = 0; i < M; ++i) a[i] = left[i0 + i];
  LRSFN_UNROLL for (int j = 0; j < N; ++j) b[j] = right[j0 + j];
  Vector<T> total[M][N] = {};
  auto accumulate = [&](auto read) __attribute__((always_inline)) {
    Vector<T> x[M];
    LRSFN_UNROLL for (int i = 0; i < M; ++i) x[i] = read(a[i]);
    LRSFN_UNROLL for (int j = 0; j < N; ++j) {
      const Vector<T> y = kDiagonal ? x[j % M] : read(b[j]);
      LRSFN_UNROLL for (int i = kDiagonal ? j : 0; i < M; ++i) total[i][j] += x[i] * y;
    }
  };
  Prefetcher ahead = next_tile;
  Index k = 0;
  for (; k + kLanes<T> <= width; k += kLanes<T>) {
    ahead.step();
    accumulate([&](auto* row) { return load(row + k); });
  }
  next_tile = ahead;
  if (k < width) accumulate([&](auto* row) { return load_first(row + k, width - k); });
  LRSFN_UNROLL for (int i = 0; i < M; ++i) {
    LRSFN_UNROLL for (int j = 0; j < (kDiagonal ? i + 1 : N); ++j) {
      if (i0 + i < left.count && j0 + j < right.count) {
        sums[(i0 + i) * right.count + j0 + j] += sum_lanes<T>(total[i][j]);
      }
    }
  }
}

template <class T, class S>
void add_gram(Rows<S> rows, Index width, double* sums, Prefetcher& next_tile) {
  for (Index i = 0; i < rows.count; i += kDotRows) {
    for (Index j = 0; j < i; j += kDotRows) {
      add_dots<T, kDotRows, kDotRows, false>(rows, i, rows, j, width, sums, next_tile);
    }
    add_dots<T, kDotRows, kDotRows, true>(rows, i, rows, i, width, sums, next_tile);
  }
}

// Tiles of many rows are narrower, to stay in the second-level cache.
template <class T>
Index tile_width(Index rows) {
  Index width = kTile;
  while (width > 128 && rows * width * sizeof(T) > 256 * 1024) width /= 2;
  return width;
}

template <class S, class T>
void gram_as(Block block, Range range, const double* scales, double* sums, T* packed) {
  const Index tile = tile_width<T>(block.rows);
  for (Index start = range.begin; start < range.end; start += tile) {
    const S* source = static_cast<const S*>(block.data) + start;
    const Index width = min(tile, range.end - start);
    for (Index row = 0; row < block.rows; ++row) {
      const T scale = scales[row];
      const S* __restrict from = source + row * block.stride;
      T* __restrict to = packed + row * tile;
      for (Index k = 0; k < width; ++k) to[k] = T(from[k]) * scale;
    }
    Prefetcher next(source + width, block.rows, min(tile, range.end - start - width), block.stride);
    add_gram<T>(Rows<T>{packed, block.rows, tile}, width, sums, next);
  }
}

void gram(Block block, Range range, const double* scales, bool wide, double* sums, void* scratch) {
  if (wide && block.type == Type::kFloat32) {
    return gram_as<float>(block, range, scales, sums, static_cast<double*>(scratch));
  }
  with_types(block.type, [&](auto stored, auto arithmetic) {
    using T = decltype(arithmetic);
    gram_as<decltype(stored)>(block, range, scales, sums, static_cast<T*>(scratch));
  });
}

void project(Block block, Block vectors, Range range, double* sums) {
  with_types(block.type, [&](auto stored, auto arithmetic) {
    using S = decltype(stored);
    using T = decltype(arithmetic);
    auto left = [&](Index at) {
      return Rows<T>{static_cast<const T*>(vectors.data) + at, vectors.rows, vectors.stride};
    };
    auto right = [&](Index at) {
      return Rows<S>{static_cast<const S*>(block.data) + at, block.rows, block.stride};
    };
    // A few long streams at a time suit the hardware's own prefetcher.
    constexpr Index kRun = 16 * kTile;
    Prefetcher none;
    for (Index run = range.begin; run < range.end; run += kRun) {
      const Index end = min(run + kRun, range.end);
      for (Index j = 0; j < block.rows; j += kDotRows) {
        for (Index at = run; at < end; at += kTile) {
          const Index width = min(kTile, end - at);
          Index i = 0;
          // Eight vectors, the usual group, would leave a fifth of two squares idle.
          for (; kDotRows == 5 && vectors.rows == 8 && i < 8; i += 4) {
            add_dots<T, 4, kDotRows, false>(left(at), i, right(at), j, width, sums, none);
          }
          for (; vectors.rows - i > 2; i += kDotRows) {
            add_dots<T, kDotRows, kDotRows, false>(left(at), i, right(at), j, width, sums, none);
          }
          if (vectors.rows - i == 2) {
            add_dots<T, 2, kDotRows, false>(left(at), i, right(at), j, width, sums, none);
          } else if (vectors.rows - i == 1) {
            add_dots<T, 1, kDotRows, false>(left(at), i, right(at), j, width, sums, none);
          }
        }
      }
    }
  });
}

void row_peaks(Block block, Range range, double* peaks) {
  with_types(block.type, [&](auto stored, auto arithmetic) {
    using T = decltype(arithmetic);
    for (Index row = 0; row < block.rows; ++row) {
      const auto* values = static_cast<const decltype(stored)*>(block.data) + row * block.stride;
      Vector<T> high = {}, low = {};
      for (Index k = range.begin; k < range.end; k += kLanes<T>) {
        const Index left = range.end - k;
        const Vector<T> x = left < kLanes<T> ? load_first(values + k, left) : load(values + k);
        high = max(high, x);
        low = min(low, x);
      }
      for (int i = 0; i < kLanes<T>; ++i) peaks[row] = max<double>(peaks[row], max(high[i], -low[i]));
    }
  });
}

}  // namespace
}  // namespace lrsfn
