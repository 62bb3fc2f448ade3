// The loops that loops.h lists, compiled once for each instruction set.
#include "kernels/quantize/loops.h"

#include "kernels/simd/primitives.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {
namespace {

JAXCOLL_INLINE S32 larger(S32 x, S32 y) { return x > y ? x : y; }
JAXCOLL_INLINE S32 magnitude_bits(F32 x) { return S32(x) & 0x7fffffff; }

// Calls body(x, at, count) for each panel. The last is padded with zeros.
template <DType kType, class Body>
JAXCOLL_INLINE void for_each_panel(const RowPart& part, const Body& body) {
  const std::byte* const in = part.in;
  const int64_t count = part.count;
  F32 x[2];
  int64_t at = 0;
  for (; at + kPanel <= count; at += kPanel) {
    decode<kType>(in + at * kSize<kType>, x);
    body(x, at, kPanel);
  }
  if (at == count) return;
  std::byte padded[2 * kVectorBytes] = {};
  __builtin_memcpy(padded, in + at * kSize<kType>, (count - at) * kSize<kType>);
  decode<kType>(padded, x);
  body(x, at, count - at);
}

template <DType kType>
void raise_maxima_of(const RowPart& part, int32_t* maxima) {
  if (!part.shares_scale) {
    return for_each_panel<kType>(part, [maxima](const F32(&x)[2], int64_t at, int64_t count) {
      S32 most[2] = {};
      __builtin_memcpy(most, maxima + at, count * sizeof(int32_t));
      for (int v = 0; v < 2; ++v) most[v] = larger(most[v], magnitude_bits(x[v]));
      __builtin_memcpy(maxima + at, most, count * sizeof(int32_t));
    });
  }
  S32 most = S32{} + *maxima;
  for_each_panel<kType>(part, [&most](const F32(&x)[2], int64_t, int64_t) {
    most = larger(most, larger(magnitude_bits(x[0]), magnitude_bits(x[1])));
  });
  for (int i = 0; i < kLanes; ++i) *maxima = most[i] > *maxima ? most[i] : *maxima;
}

template <DType kTo>
JAXCOLL_INLINE U32 code_of(F32 x) {
  if constexpr (kTo == DType::kF8E4M3FN) {
    return round_to_code<4, 3, 0x7e>(x);
  } else if constexpr (kTo == DType::kF8E5M2) {
    return round_to_code<5, 2, 0x7b>(x);
  } else {
    // The last place of this number is worth 1, so adding it does the rounding. The product is
    // within a few ulps of the range, or else a NaN, which its scale shows too.
    const U32 code = U32(x + 0x1.8p23f) & 0xff;
    return code & U32(x == x);  // NOLINT(misc-redundant-expression)
  }
}

template <DType kType, DType kTo>
void encode_as(const RowPart& part, const float* factors, std::byte* out) {
  const auto write = [out](F32 first, F32 second, int64_t at, int64_t count) {
    std::byte codes[kPanel];
    store_codes<1>(codes, code_of<kTo>(first), code_of<kTo>(second));
    __builtin_memcpy(out + at, codes, count);
  };
  if (part.shares_scale) {
    const F32 factor = splat(*factors);
    return for_each_panel<kType>(part, [&](const F32(&x)[2], int64_t at, int64_t count) {
      write(x[0] * factor, x[1] * factor, at, count);
    });
  }
  for_each_panel<kType>(part, [&](const F32(&x)[2], int64_t at, int64_t count) {
    F32 factor[2] = {};
    __builtin_memcpy(factor, factors + at, count * sizeof(float));
    write(x[0] * factor[0], x[1] * factor[1], at, count);
  });
}

template <DType kType>
void encode_from(const RowPart& part, const float* factors, DType to, std::byte* out) {
  if (to == DType::kF8E4M3FN) return encode_as<kType, DType::kF8E4M3FN>(part, factors, out);
  if (to == DType::kF8E5M2) return encode_as<kType, DType::kF8E5M2>(part, factors, out);
  encode_as<kType, DType::kS8>(part, factors, out);
}

void raise_maxima(const RowPart& part, int32_t* maxima) {
  if (part.type == DType::kBF16) return raise_maxima_of<DType::kBF16>(part, maxima);
  if (part.type == DType::kF16) return raise_maxima_of<DType::kF16>(part, maxima);
  raise_maxima_of<DType::kF32>(part, maxima);
}

void encode(const RowPart& part, const float* factors, DType to, std::byte* out) {
  if (part.type == DType::kBF16) return encode_from<DType::kBF16>(part, factors, to, out);
  if (part.type == DType::kF16) return encode_from<DType::kF16>(part, factors, to, out);
  encode_from<DType::kF32>(part, factors, to, out);
}

}  // namespace

extern constinit const QuantizeLoops kQuantize = {raise_maxima, encode};

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
