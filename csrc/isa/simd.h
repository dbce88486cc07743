// Vectors of the widest kind that this translation unit may use, and their loads and stores.
#pragma once

#include "../kernels.h"

#define LRSFN_INLINE inline __attribute__((always_inline))
#define LRSFN_UNROLL _Pragma("GCC unroll 16")

namespace lrsfn {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int N>
struct Pack {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vector = typename Pack<T, kLanes<T>>::Type;

template <class T>
LRSFN_INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T>
LRSFN_INLINE T max(T a, T b) { return a < b ? b : a; }

template <class To, class From>
LRSFN_INLINE To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  std::uint16_t bits;
  BFloat16() = default;
  LRSFN_INLINE explicit BFloat16(float value) {
    const auto word = bits_as<std::uint32_t>(value);
    bits = value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  LRSFN_INLINE operator float() const { return bits_as<float>(std::uint32_t{bits} << 16); }
};

// Selections are masks rather than branches, so that loops over these vectorise.
LRSFN_INLINE std::uint32_t pick(bool first, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = -std::uint32_t{first};
  return (a & mask) | (b & ~mask);
}

struct Float16 {
  std::uint16_t bits;
  LRSFN_INLINE explicit Float16(float value) {
    const auto word = bits_as<std::uint32_t>(value), size = word & 0x7FFFFFFF;
    // Adding 0.5 leaves a subnormal's mantissa, correctly rounded, in the low bits.
    const auto subnormal = bits_as<std::uint32_t>(bits_as<float>(size) + 0.5f) & 0x7FF;
    const auto normal = min<std::uint32_t>((size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00);
    const auto finite = pick(size < 113u << 23, subnormal, normal);
    bits = (word >> 16 & 0x8000) | pick(size > 0x7F800000, 0x7E00, finite);
  }
  LRSFN_INLINE operator float() const {
    const std::uint32_t size = bits & 0x7FFF;
    const auto subnormal = bits_as<std::uint32_t>(static_cast<std::int32_t>(size) * 0x1p-24f);
    const auto normal = (size << 13) + pick(size >= 0x7C00, 224u << 23, 112u << 23);
    return bits_as<float>((bits & 0x8000u) << 16 | pick(size < 0x400, subnormal, normal));
  }
};

template <class T>
LRSFN_INLINE auto load(const T* from) {
  Vector<T> vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

LRSFN_INLINE Vector<float> load(const BFloat16* from) {
  Pack<std::uint16_t, kLanes<float>>::Type halves;
  __builtin_memcpy(&halves, from, sizeof halves);
  return bits_as<Vector<float>>(__builtin_convertvector(halves, Vector<std::uint32_t>) << 16);
}

// The first `count` elements, then zeros.
template <class S>
LRSFN_INLINE auto load_first(const S* from, Index count) {
  S padded[sizeof(load(from)) / sizeof(load(from)[0])] = {};
  __builtin_memcpy(padded, from, count * sizeof(S));
  return load(padded);
}

template <class T>
LRSFN_INLINE void store(T* to, Vector<T> vector) { __builtin_memcpy(to, &vector, sizeof vector); }

template <class T, int N = kLanes<T>>
LRSFN_INLINE double sum_lanes(typename Pack<T, N>::Type vector) {
  if constexpr (N == 2) {
    return double{vector[0]} + double{vector[1]};
  } else {
    typename Pack<T, N / 2>::Type halves[2];
    __builtin_memcpy(halves, &vector, sizeof vector);
    return sum_lanes<T, N / 2>(halves[0] + halves[1]);
  }
}

// Calls `body` with a value of the block's storage type and one of its arithmetic type.
template <class Body>
LRSFN_INLINE void with_types(Type type, Body body) {
  if (type == Type::kFloat64) body(double{}, double{});
  else if (type == Type::kFloat32) body(float{}, float{});
  else body(BFloat16{}, float{});
}

// Fetches the next tile a line at a time from inside the arithmetic on this one. The hardware
// cannot: it loses track of so many rows, and is idle while a tile is worked on from the cache.
class Prefetcher {
 public:
  Prefetcher() = default;
  template <class S>
  Prefetcher(const S* tile, Index rows, Index columns, Index stride)
      : at_(reinterpret_cast<std::uintptr_t>(tile)),
        row_bytes_((max<Index>(columns, 0) * sizeof(S) + 63) / 64 * 64),
        stride_bytes_(stride * sizeof(S)),
        row_end_(at_ + row_bytes_),
        rows_left_(columns > 0 ? rows : 0) {}

  LRSFN_INLINE void step() {
    if (rows_left_ == 0) return;
    __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
    if ((at_ += 64) == row_end_) {
      row_end_ += stride_bytes_;
      at_ = row_end_ - row_bytes_;
      --rows_left_;
    }
  }

 private:
  std::uintptr_t at_ = 0, row_bytes_ = 0, stride_bytes_ = 0, row_end_ = 0;
  Index rows_left_ = 0;
};

}  // namespace
}  // namespace lrsfn
