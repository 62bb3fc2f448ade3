// Scalar conversions between f32 and the narrow floats.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace jaxcoll {

template <int E, int M, bool kHasInf>
float widen(uint32_t code) {
  constexpr int kBias = (1 << (E - 1)) - 1, kTop = (1 << E) - 1;
  const int e = (code >> M) & kTop, f = code & ((1 << M) - 1);
  float x = std::ldexp(float(e ? f + (1 << M) : f), std::max(e, 1) - kBias - M);
  if (e == kTop && kHasInf) x = f ? NAN : INFINITY;
  if (e == kTop && !kHasInf && f == (1 << M) - 1) x = NAN;
  return code >> (E + M) ? -x : x;
}

template <int E, int M>
uint32_t narrow(float x, uint32_t largest) {
  constexpr int kBias = (1 << (E - 1)) - 1;
  const uint32_t sign = uint32_t{std::signbit(x)} << (E + M);
  if (std::isnan(x)) return sign | ((1 << (E + M)) - 1);
  x = std::min(std::fabs(x), 1e6f);
  const int e = x == 0 ? 1 - kBias : std::max(std::ilogb(x), 1 - kBias);
  const auto code = uint32_t(((e + kBias - 1) << M) + std::lrint(std::ldexp(x, M - e)));
  return sign | std::min(code, largest);
}

inline float widen_bf16(uint32_t code) { return std::bit_cast<float>(code << 16); }

inline uint32_t narrow_bf16(float x) {
  const auto u = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? (u >> 16) | 0x40 : (u + 0x7fff + ((u >> 16) & 1)) >> 16;
}

}  // namespace jaxcoll
