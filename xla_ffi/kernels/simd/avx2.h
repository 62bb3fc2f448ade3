// The primitives of the AVX2, FMA and F16C path. portable.h says what each one does.
#pragma once

#include <immintrin.h>

#include "kernels/simd/vector.h"

namespace jaxcoll::kernels::avx2 {

JAXCOLL_INLINE __m128i load_16(const std::byte* in) {
  return __m128i(load<Vector<int32_t, 16>>(in));
}

JAXCOLL_INLINE void store_16(std::byte* out, __m128i x) { store(out, Vector<int32_t, 16>(x)); }

JAXCOLL_INLINE F32 mul_add(F32 x, F32 y, F32 z) { return _mm256_fmadd_ps(x, y, z); }

JAXCOLL_INLINE void accumulate(F32& sum, F32 x, F32 y) {
#ifdef __clang__
  sum = mul_add(x, y, sum);
#else
  // Left to itself, GCC reorders these and moves sums between registers until it has to spill.
  asm volatile("vfmadd231ps %1, %2, %0" : "+x"(sum) : "xm"(x), "x"(y));
#endif
}

JAXCOLL_INLINE float sum_lanes(F32 x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

JAXCOLL_INLINE U32 load_blocks(const std::byte* const* rows, int step, int64_t offset) {
  return U32(_mm256_set_m128i(load_16(rows[step] + offset), load_16(*rows + offset)));
}

template <int64_t kBytes>
JAXCOLL_INLINE void zip(U32 first, U32 second, U32& low, U32& high) {
  const auto x = __m256i(first);
  const auto y = __m256i(second);
  if constexpr (kBytes == 1) {
    low = U32(_mm256_unpacklo_epi8(x, y));
    high = U32(_mm256_unpackhi_epi8(x, y));
  } else if constexpr (kBytes == 2) {
    low = U32(_mm256_unpacklo_epi16(x, y));
    high = U32(_mm256_unpackhi_epi16(x, y));
  } else {
    low = U32(_mm256_unpacklo_epi32(x, y));
    high = U32(_mm256_unpackhi_epi32(x, y));
  }
}

JAXCOLL_INLINE U32 zip_blocks(U32 x) { return U32(_mm256_permute4x64_epi64(__m256i(x), 0xd8)); }

// With x an e4m3fn code as a signed byte and t = (x + 1) & 0x80, 128 * (x + t) is the f16 of
// 1/256 of its value: t clears the copy of the sign in the top exponent bit, except for the two
// NaN codes, whose carry sets it. `pairs` holds x and t in adjacent bytes.
JAXCOLL_INLINE U32 e4m3_halves(U32 pairs) {
  return U32(_mm256_maddubs_epi16(_mm256_set1_epi8(-128), __m256i(pairs)));
}

// The first 8 codes of each 16-byte block go to out[0], and the others to out[1].
template <DType kType>
JAXCOLL_INLINE void to_halves(U32 codes, U32 (&out)[2]) {
  if constexpr (kType == DType::kF8E5M2) {
    zip<1>(U32{}, codes, out[0], out[1]);
  } else if constexpr (kType == DType::kS8) {
    zip<1>(U32(_mm256_abs_epi8(__m256i(codes))), codes & 0x80808080, out[0], out[1]);
  } else {
    zip<1>(codes, U32((Vector<uint8_t>(codes) + 1) & 0x80), out[0], out[1]);
    out[0] = e4m3_halves(out[0]);
    out[1] = e4m3_halves(out[1]);
  }
}

template <DType kType>
JAXCOLL_INLINE F32 decode_8(const std::byte* in) {
  if constexpr (kType == DType::kF32) {
    return load<F32>(in);
  } else if constexpr (kType == DType::kF16) {
    return _mm256_cvtph_ps(load_16(in));
  } else if constexpr (kType == DType::kBF16) {
    const __m256i spread =
        _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9, -1,
                         -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return F32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(in)), spread));
  } else if constexpr (kType == DType::kF8E5M2) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(__m128i{}, _mm_loadu_si64(in)));
  } else {
    static_assert(kType == DType::kS8);
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(in)));
  }
}

template <DType kType, int kCount>
JAXCOLL_INLINE void decode(const std::byte* in, F32 (&out)[kCount]) {
  if constexpr (kType == DType::kF8E4M3FN) {
    static_assert(kCount == 2);
    const __m256i twice = _mm256_setr_epi8(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9,
                                           9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15);
    const auto x =
        Vector<uint16_t>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(in)), twice));
    const auto halves = __m256i(e4m3_halves(U32((x + 0x100) & 0x80ff)));
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  } else {
    JAXCOLL_UNROLL
    for (int v = 0; v < kCount; ++v) out[v] = decode_8<kType>(in + v * kLanes * kSize<kType>);
  }
}

template <DType kType>
JAXCOLL_INLINE void stash(const std::byte* in, std::byte* out) {
  U32 halves[2];
  to_halves<kType>(load<U32>(in), halves);
  store(out, halves[0]);
  store(out + kVectorBytes, halves[1]);
}

// zip works within 16-byte blocks, which swaps the middle two of four.
JAXCOLL_INLINE F32 unstash(const std::byte* in, int v) {
  return decode_8<DType::kF16>(in + (v % 2 * 2 + v / 2) * 16);
}

template <DType kType>
JAXCOLL_INLINE void pair_rows(const std::byte* first, const std::byte* second, std::byte* out) {
  const std::byte* const rows[] = {first, second};
  U32 halves[2];
  if constexpr (kType == DType::kF16) {
    halves[0] = load_blocks(rows, 1, 0);
    halves[1] = load_blocks(rows, 1, 16);
  } else {
    to_halves<kType>(load_blocks(rows, 1, 0), halves);
  }
  store(out, halves[0]);
  store(out + kVectorBytes, halves[1]);
}

JAXCOLL_INLINE void decode_paired(const std::byte* pair, int64_t row, F32 (&out)[2]) {
  out[0] = decode_8<DType::kF16>(pair + row * 16);
  out[1] = decode_8<DType::kF16>(pair + row * 16 + kVectorBytes);
}

template <int64_t kBytes>
JAXCOLL_INLINE void store_codes(std::byte* out, U32 first, U32 second) {
  const auto words = __m256i(zip_blocks(U32(_mm256_packus_epi32(__m256i(first), __m256i(second)))));
  if constexpr (kBytes == 2) {
    store(out, U32(words));
  } else {
    store_16(out,
             _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
}

JAXCOLL_INLINE void store_f16(std::byte* out, F32 first, F32 second) {
  store_16(out, _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
  store_16(out + 16, _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace jaxcoll::kernels::avx2
