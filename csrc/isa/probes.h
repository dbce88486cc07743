// Probes from a counter: the same values as `probe_bits` in the torch backend.
#pragma once

#include "simd.h"

namespace lrsfn {
namespace {

LRSFN_INLINE std::uint32_t mix(std::uint32_t word, std::uint32_t salt = 0) {
  word = (word ^ word >> 16) * 0x21F0AAADu ^ salt;
  word = (word ^ word >> 15) * 0x735A2D97u;
  return word ^ word >> 15;
}

void fill_probes(Block block, Range range, const std::int64_t* key, Index first_row) {
  with_types(block.type, [&](auto stored, auto) {
    using S = decltype(stored);
    for (Index row = 0; row < block.rows; ++row) {
      const auto index = static_cast<std::uint32_t>(first_row) + static_cast<std::uint32_t>(row);
      std::uint32_t offset = mix(index + 0x1B873593u), salt = mix(index + 0x3C6EF372u);
      for (int word = 0; word < 4; ++word) {
        offset = mix(offset ^ static_cast<std::uint32_t>(key[word / 2] >> word % 2 * 32), salt);
        salt = mix(salt, offset);
      }
      for (Index start = range.begin; start < range.end; start += kTile) {
        S* out = static_cast<S*>(block.data) + row * block.stride + start;
        const std::uint32_t counter = offset + static_cast<std::uint32_t>(start);
        const std::uint32_t tile_salt = salt ^ static_cast<std::uint32_t>(start >> 32);
        const int width = min(kTile, range.end - start);
        for (int i = 0; i < width; ++i) {
          const auto odd = static_cast<std::int32_t>(mix(counter + i, tile_salt) >> 8 | 1);
          out[i] = S((odd - (1 << 23)) * 0x1p-23f);
        }
      }
    }
  });
}

}  // namespace
}  // namespace lrsfn
