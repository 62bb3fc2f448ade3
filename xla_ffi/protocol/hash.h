// Hashes that come out equal in every process, for the keys by which calls are matched.
#pragma once

#include <cstdint>

namespace jaxcoll {

constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t x = (seed ^ value) * 0x9e3779b97f4a7c15U + seed;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U + 1;
  return x ^ (x >> 29);
}

template <typename Range>
constexpr uint64_t mix_all(uint64_t seed, const Range& values) {
  for (const auto value : values) seed = mix(seed, static_cast<uint64_t>(value));
  return mix(seed, values.size());
}

}  // namespace jaxcoll
