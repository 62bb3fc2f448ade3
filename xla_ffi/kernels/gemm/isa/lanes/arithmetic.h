// The ways to multiply a word of `b`, which is 32 bits of one column's codes along K. Each has:
//
//   kBits            of a code
//   kParts           A word is decoded into this many parts. Each meets 32 bits of decoded `a`.
//   part(word, i)    one of them
//   add(sum, b, a)   adds their products
//   plus(x, y)       adds two sums
//   total(sum)       the sum in f32, kGain too large
//   kLongest         the longest stretch
//   kIsSlow          whether add() takes several cycles, so that few rows need several sums
//
// Those that scale the sums, and not the elements of `a`, also have:
//
//   kTypeOfA         the only one that it takes
//   offset(type)     what part() adds to each code, if kHasOffset
//   product(b, a)    starts a sum
#pragma once

#include "kernels/gemm/isa/lanes/primitives.h"

namespace jaxcoll::kernels::JAXCOLL_ISA::lanes {

// Stretches start at multiples of this depth, and the loops advance by it.
inline constexpr int64_t kStep = 16;

// A sum of so many products of two int8 is exact in an f32.
inline constexpr int64_t kExactDepth = 512;

// Looks up the codes of a word, each in a byte of its own: first the even ones, and then the odd.
class Nibbles {
 public:
  JAXCOLL_INLINE Nibbles(DType type, int offset) {
    const auto* const units = reinterpret_cast<const std::byte*>(nibble_table(type).units);
    table_ = U32(Vector<uint8_t>(load_blocks(&units, 0, 0)) + static_cast<uint8_t>(offset));
    keep_in_register(mask_);
  }

  JAXCOLL_INLINE U32 part(U32 word, int i) const {
    return look_up(table_, word >> (4 * i) & mask_);
  }

 private:
  U32 table_;
  U32 mask_ = U32{} + 0x0f0f0f0f;
};

// Four products of bytes in one instruction, which on x86 wants the codes unsigned.
template <int kCodeBits>
class Quads {
 public:
  using Sum = S32;
  static constexpr int kBits = kCodeBits;
  static constexpr int kParts = 8 / kBits;
  static constexpr int64_t kLongest = kExactDepth;
  static constexpr float kGain = 1;
  static constexpr bool kIsSlow = true;

  static constexpr DType kTypeOfA = DType::kS8;
  static constexpr bool kHasOffset = kVectorBytes > 16;
  static constexpr int offset(DType type) {
    return !kHasOffset ? 0 : kBits == 8 ? 128 : nibble_table(type).offset;
  }

  JAXCOLL_INLINE explicit Quads(DType type) : nibbles_(type, offset(type)) {}

  JAXCOLL_INLINE U32 part(U32 word, int i) const {
    return kBits == 8 ? word ^ (kHasOffset ? 0x80808080 : 0) : nibbles_.part(word, i);
  }
#if JAXCOLL_PER_WORD == 4
  JAXCOLL_INLINE static void add(Sum& sum, U32 b, U32 a) {
    add_products_of_quads(sum, Operands(b), Operands(a));
  }
  JAXCOLL_INLINE static Sum product(U32 b, U32 a) {
    Sum sum = {};
    add(sum, b, a);
    return sum;
  }
#endif
  JAXCOLL_INLINE static Sum plus(Sum x, Sum y) { return x + y; }
  JAXCOLL_INLINE static F32 total(Sum sum) { return __builtin_convertvector(sum, F32); }

 private:
  const Nibbles nibbles_;
};

#if JAXCOLL_VECTOR_BYTES > 16

// Without VNNI, a lane holds two sums of 16 bits. That suffices for 32 products with 4-bit codes.
// The offset may make a sum wrap on the way, but not at its end.
class NarrowQuads : public Quads<4> {
 public:
  static constexpr int64_t kLongest = 32;
  static constexpr bool kIsSlow = false;

  using Quads::Quads;

  JAXCOLL_INLINE static void add(Sum& sum, U32 b, U32 a) {
    add_products_of_bytes(sum, Operands(b), Operands(a));
  }
  JAXCOLL_INLINE static Sum product(U32 b, U32 a) {
    Sum sum;
    multiply_bytes(sum, Operands(b), Operands(a));
    return sum;
  }
  JAXCOLL_INLINE static Sum plus(Sum x, Sum y) {
    return Sum(Vector<uint16_t>(x) + Vector<uint16_t>(y));
  }
  JAXCOLL_INLINE static F32 total(Sum halves) {
    Sum sum;
    multiply_halves(sum, Operands(halves), Operands(U32{} + 0x00010001));
    return __builtin_convertvector(sum, F32);
  }
};

// Two products of full int8 can saturate 16 bits, so without VNNI both sides are widened first.
class Pairs {
 public:
  using Sum = S32;
  static constexpr int kBits = 8;
  static constexpr int kParts = 2;
  static constexpr int64_t kLongest = kExactDepth;
  static constexpr float kGain = 1;
  static constexpr bool kIsSlow = false;

  static constexpr DType kTypeOfA = DType::kS8;
  static constexpr bool kHasOffset = false;
  static constexpr int offset(DType /*type*/) { return 0; }

  JAXCOLL_INLINE explicit Pairs(DType /*type*/) { keep_in_register(low_bytes_); }

  JAXCOLL_INLINE U32 part(U32 word, int i) const {
    if (i == 1) return U32(Vector<int16_t>(word) >> 8);
    S32 even;
    multiply_bytes(even, Operands(low_bytes_), Operands(word));
    return U32(even);
  }
  JAXCOLL_INLINE static void add(Sum& sum, U32 b, U32 a) {
    add_products_of_halves(sum, Operands(b), Operands(a));
  }
  JAXCOLL_INLINE static Sum product(U32 b, U32 a) {
    Sum sum;
    multiply_halves(sum, Operands(b), Operands(a));
    return sum;
  }
  JAXCOLL_INLINE static Sum plus(Sum x, Sum y) { return x + y; }
  JAXCOLL_INLINE static F32 total(Sum sum) { return __builtin_convertvector(sum, F32); }

 private:
  U32 low_bytes_ = U32{} + 0x00010001;
};

#endif

#if JAXCOLL_PER_WORD == 2

// For a bf16 `a`. Each half of a word looks up one of its four codes. A sum is the bits of an f32.
class BF16Pairs {
 public:
  using Sum = S32;
  static constexpr int kBits = 4;
  static constexpr int kParts = 4;
  static constexpr int64_t kLongest = kExactDepth;
  static constexpr bool kIsSlow = true;

  static constexpr DType kTypeOfA = DType::kBF16;
  static constexpr bool kHasOffset = false;
  static constexpr int offset(DType /*type*/) { return 0; }

  // An index has five bits, so the table is there twice.
  JAXCOLL_INLINE explicit BF16Pairs(DType type) {
    const auto units = load<Vector<int8_t, 16>>(nibble_table(type).units);
    const auto values =
        U32(__builtin_convertvector(S32(_mm512_cvtepi8_epi32(__m128i(units))), F32));
    const auto half = _mm512_cvtepi32_epi16(__m512i(values >> 16));
    const decltype(half) both[] = {half, half};
    table_ = load<U32>(both);
  }

  JAXCOLL_INLINE U32 part(U32 word, int i) const {
    return U32(_mm512_permutexvar_epi16(__m512i(word >> (4 * i)), __m512i(table_)));
  }
  JAXCOLL_INLINE static void add(Sum& sum, U32 b, U32 a) {
    auto floats = F32(sum);
    add_products_of_pairs(floats, Operands(b), Operands(a));
    sum = Sum(floats);
  }
  JAXCOLL_INLINE static Sum product(U32 b, U32 a) {
    Sum sum = {};
    add(sum, b, a);
    return sum;
  }
  JAXCOLL_INLINE static Sum plus(Sum x, Sum y) { return Sum(F32(x) + F32(y)); }
  JAXCOLL_INLINE static F32 total(Sum sum) { return F32(sum); }

 private:
  U32 table_;
};

#endif

// For any `a`, in f32. An infinity in `a` must meet the difference of a code and its zero point, so
// that is taken here and not from the sum.
template <int kCodeBits, bool kHasZeroPoints>
class Floats {
 public:
  using Sum = F32;
  static constexpr int kBits = kCodeBits;
  static constexpr int kParts = 32 / kBits;
  static constexpr int64_t kLongest = kExactDepth;
  static constexpr bool kIsSlow = true;
  static constexpr bool kSubtracts = kHasZeroPoints;
  // AVX-512 looks up whole floats. Elsewhere a code is moved to the top of its lane.
  static constexpr bool kLooksUpFloats = kBits == 4 && kLanes == 16;
  static constexpr float kGain = kLooksUpFloats ? 1 : 0x1p24f;

  JAXCOLL_INLINE explicit Floats(DType type) : nibbles_(type, 0) {
    for (int i = 0; kLooksUpFloats && i < kLanes; ++i) floats_[i] = nibble_table(type).units[i];
  }

  JAXCOLL_INLINE void use_zero_points(F32 zero_points) { zero_points_ = zero_points * kGain; }

  JAXCOLL_INLINE U32 part(U32 word, int i) const {
    return U32(kSubtracts ? value(word, i) - zero_points_ : value(word, i));
  }
  JAXCOLL_INLINE static void add(Sum& sum, U32 b, U32 a) { accumulate(sum, F32(a), F32(b)); }
  JAXCOLL_INLINE static Sum plus(Sum x, Sum y) { return x + y; }
  JAXCOLL_INLINE static F32 total(Sum sum) { return sum; }

 private:
  JAXCOLL_INLINE F32 value(U32 word, int i) const {
#if JAXCOLL_VECTOR_BYTES == 64
    if (kLooksUpFloats) return permute(floats_, word >> (4 * i));
#endif
    const U32 top = kBits == 8 ? to_top(word, i) : to_top(nibbles_.part(word, i % 2), i / 2);
    return __builtin_convertvector(S32(top), F32);
  }

  // A shuffle clears the bytes whose index has its top bit set.
  JAXCOLL_INLINE static U32 to_top(U32 bytes, int i) {
    if (i == 0) return bytes << 24;
    if (kLanes == 4 || i == 3) return bytes << (24 - 8 * i) & 0xff000000;
    return look_up(bytes, U32(lane_numbers() % 4 * 4 + i) << 24 | 0x808080);
  }

  const Nibbles nibbles_;
  F32 floats_ = {};
  F32 zero_points_ = {};
};

template <class Arithmetic>
inline constexpr bool kScalesSums = requires { Arithmetic::offset(DType{}); };
template <class Arithmetic, DType kType>
inline constexpr bool kIsFor = requires { requires Arithmetic::kTypeOfA == kType; };

// The words of a step in `b`, and its parts, of which a row of decoded `a` has as many.
template <class Arithmetic>
inline constexpr int kStepWords = kStep * Arithmetic::kBits / 32;
template <class Arithmetic>
inline constexpr int kStepParts = kStepWords<Arithmetic> * Arithmetic::kParts;

}  // namespace jaxcoll::kernels::JAXCOLL_ISA::lanes
