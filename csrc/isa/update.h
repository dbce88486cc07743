// target ← keep · target + rate · scale ⊙ (coefficients · block + coefficient · vector)
#pragma once

#include "simd.h"

namespace lrsfn {
namespace {

constexpr Index kUpdateRun = 4 * kTile;

template <int N, class S, class T>
void add_rows(const S* rows, Index stride, const double* coefficients, Index width, T* __restrict step) {
  T weights[N];
  for (int i = 0; i < N; ++i) weights[i] = coefficients[i];
  for (Index k = 0; k < width; ++k) {
    T total = step[k];
    LRSFN_UNROLL for (int i = 0; i < N; ++i) total += weights[i] * rows[i * stride + k];
    step[k] = total;
  }
}

template <class S, class T>
void add_combination(const S* rows, Index count, Index stride, const double* coefficients,
                     Index width, T* step) {
  Index i = 0;
  for (; i + 8 <= count; i += 8) add_rows<8>(rows + i * stride, stride, coefficients + i, width, step);
  for (; i + 4 <= count; i += 4) add_rows<4>(rows + i * stride, stride, coefficients + i, width, step);
  for (; i < count; ++i) add_rows<1>(rows + i * stride, stride, coefficients + i, width, step);
}

template <class W, class T>
void write_as(const Target& target, Index first, const T* __restrict step, Index count) {
  W* weights = static_cast<W*>(target.data) + first;
  using Wider = decltype(*weights + *step);
  const Wider keep = target.keep, rate = target.rate;
  if (target.keep == 0) {
    for (Index k = 0; k < count; ++k) weights[k] = W(rate * step[k]);
  } else {
    for (Index k = 0; k < count; ++k) weights[k] = W(keep * weights[k] + rate * step[k]);
  }
}

template <class T>
void write(const Target& target, Index first, const T* step, Index count) {
  if (target.type == Type::kFloat32) write_as<float>(target, first, step, count);
  else if (target.type == Type::kFloat64) write_as<double>(target, first, step, count);
  else if (target.type == Type::kBFloat16) write_as<BFloat16>(target, first, step, count);
  else write_as<Float16>(target, first, step, count);
}

void update(const Update& job, Range range) {
  const Block block = job.block;
  with_types(block.type, [&](auto stored, auto arithmetic) {
    using T = decltype(arithmetic);
    const Target *target = job.targets, *last = job.targets + job.target_count;
    alignas(64) T step[kUpdateRun];
    for (Index start = range.begin; start < range.end; start += kUpdateRun) {
      const Index width = min(kUpdateRun, range.end - start), end = start + width;
      __builtin_memset(step, 0, width * sizeof(T));
      add_combination(static_cast<const decltype(stored)*>(block.data) + start, block.rows,
                      block.stride, job.coefficients, width, step);
      add_rows<1>(static_cast<const T*>(job.vector) + start, 0, job.coefficients + block.rows, width, step);
      if (job.scale) {
        const T* scale = static_cast<const T*>(job.scale) + start;
        for (Index k = 0; k < width; ++k) step[k] *= scale[k];
      }
      for (; target != last && target->columns.begin < end; ++target) {
        const Index from = max(start, target->columns.begin), to = min(end, target->columns.end);
        if (from < to) write(*target, from - target->columns.begin, step + (from - start), to - from);
        if (target->columns.end > end) break;
      }
    }
  });
}

}  // namespace
}  // namespace lrsfn
