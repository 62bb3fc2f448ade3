// The kernels for an int8 `a` with an integer or 4-bit weight, and for a few rows of any `a` with a
// packed weight. A build for VNNI or `sdot` has only the first kind, and the portable one only the
// second. One for pairs of bf16 has those of the second kind that suit them.
#include "kernels/gemm/isa/lanes/dots.h"
#include "kernels/gemm/isa/lanes/long_dots.h"
#include "kernels/gemm/isa/lanes/tiles.h"

namespace jaxcoll::kernels::JAXCOLL_ISA::lanes {
namespace {

#if JAXCOLL_PER_WORD == 4
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

template <class Arithmetic>
bool suits_types(const Gemm& p) {
  if (bits_of(p.b) != Arithmetic::kBits || (bits_of(p.b) == 8 && p.b.type != DType::kS8)) {
    return false;
  }
  if constexpr (kIsFor<Arithmetic, DType::kBF16>) {
    return p.a.type == DType::kBF16 && !p.b.scale.zero_points;
  } else if constexpr (kScalesSums<Arithmetic>) {
    // AVX-512 with VNNI has loops of its own for long stretches of int8.
    constexpr int64_t kLong = 128;
    const bool is_short = lesser(p.a.scale.inner.block, p.b.scale.inner.block) < kLong;
    return p.a.type == DType::kS8 && (!kHasVnni || kLanes < 16 || is_packed(p.b) || is_short);
  } else {
    return Arithmetic::kSubtracts == (p.b.scale.zero_points != nullptr);
  }
}

// Each column is read in whole chunks. A quarter of them may be wasted, or with wide vectors half.
template <class Arithmetic>
bool suits_long_dots(const Gemm& p) {
  constexpr int64_t kUsedQuarters = kLanes == 16 ? 2 : 3;
  return p.transpose_b && p.m <= LongDots<Arithmetic>::kMaxRows && suits_types<Arithmetic>(p) &&
         !p.b.scale.zero_points &&
         kUsedQuarters * round_up(b_stride(p), kChunkBytes) <= 4 * b_stride(p);
}

// Floats have no tiles, and decoding twice is faster than unpacking.
template <class Arithmetic, bool kIsTransposed>
bool suits_dots(const Gemm& p) {
  // Interleaving int8 costs more than converting it to f32, which the AVX2 loops do.
  if (!kIsTransposed && !is_packed(p.b) && !kHasVnni && p.m <= 2) return false;
  return p.transpose_b == kIsTransposed && suits_types<Arithmetic>(p) &&
         p.m <= (kIsFor<Arithmetic, DType::kS8> ? 1 : 2) * kDotRows;
}

template <class Arithmetic>
bool suits_tiles(const Gemm& p) {
  return suits_types<Arithmetic>(p) && p.m > kDotRows;
}

// A block of a (k, n) weight is wide and shallow, so that its rows are read in long runs.
template <class Arithmetic>
Blocking dot_blocking(const Gemm& p) {
  constexpr int64_t kDepth = 32;
  return {.stretch = p.transpose_b ? Arithmetic::kLongest : lesser(Arithmetic::kLongest, kDepth),
          .alignment = kStep,
          .depth = kDepth,
          .width = Arithmetic::kBits == 4 ? 4096 : 1024,
          .pass = kDepth,
          .row_unit = p.m};
}

template <class Arithmetic>
Blocking tile_blocking(const Gemm& p) {
  constexpr int64_t kRowBytes = 4 * kStepParts<Arithmetic> / kStep;  // for an element of `a`
  constexpr int64_t kDepth = (kLanes == 16 ? 512 : 1024) / kRowBytes;
  Blocking blocking = {.stretch = Arithmetic::kLongest,
                       .alignment = kStep,
                       .depth = kDepth,
                       .width = p.transpose_b ? kTileColumns : 512 / Arithmetic::kBits,
                       .pass = kDepth,
                       .row_unit = kTileRows,
                       .max_rows = 192,
                       .decode_cost = 12};
  if (p.transpose_b) {
    blocking.pass *= greater(1, blocking.max_rows / p.m);
  } else if (p.m <= 48) {
    blocking.depth = blocking.pass = 256;
    blocking.width *= 4;
  }
  blocking.stretch = lesser(blocking.stretch, blocking.depth);
  return blocking;
}

template <class Arithmetic, bool kIsTransposed>
constexpr Kernel dots() {
  return {kScalesSums<Arithmetic> ? "dots" : "float dots",
          kIsTransposed ? Driver::kStreamed : Driver::kBlocked,
          kScalesSums<Arithmetic> ? Scaling::kSums : Scaling::kElementsOfA,
          suits_dots<Arithmetic, kIsTransposed>,
          dot_blocking<Arithmetic>,
          decode_rows<Arithmetic, kDotRows>,
          kIsTransposed ? stream_dots<Arithmetic> : multiply_dots<Arithmetic>,
          true};
}

template <class Arithmetic>
constexpr Kernel long_dots() {
  return {"long dots",
          Driver::kStreamed,
          Scaling::kSums,
          suits_long_dots<Arithmetic>,
          [](const Gemm&) {
            constexpr int64_t kStretch = LongDots<Arithmetic>::kStretch;
            return Blocking{.stretch = kStretch, .alignment = kStretch};
          },
          LongDots<Arithmetic>::decode_a,
          LongDots<Arithmetic>::multiply,
          true};
}

template <class Arithmetic>
constexpr Kernel tiles() {
  return {"tiles",
          Driver::kBlocked,
          Scaling::kSums,
          suits_tiles<Arithmetic>,
          tile_blocking<Arithmetic>,
          decode_rows<Arithmetic, kTileRows>,
          multiply_tiles<Arithmetic>,
          true};
}

#if JAXCOLL_PER_WORD == 4
using ForBytes = Quads<8>;
using ForNibbles = Quads<4>;
#elif JAXCOLL_VECTOR_BYTES > 16
using ForBytes = Pairs;
using ForNibbles = NarrowQuads;
#endif

#if JAXCOLL_PER_WORD == 2
constexpr Kernel kKernels[] = {long_dots<BF16Pairs>(), dots<BF16Pairs, true>(),
                               dots<BF16Pairs, false>()};
#else
constexpr Kernel kKernels[] = {
#if JAXCOLL_PER_WORD == 4 || JAXCOLL_VECTOR_BYTES > 16
    long_dots<ForNibbles>(),
    dots<ForNibbles, true>(),
    dots<ForNibbles, false>(),
    long_dots<ForBytes>(),
    dots<ForBytes, true>(),
    dots<ForBytes, false>(),
#endif
#if JAXCOLL_VECTOR_BYTES > 16  // Arm has tiles of its own
    tiles<ForNibbles>(),
    tiles<ForBytes>(),
#endif
#if JAXCOLL_PER_WORD != 4
    dots<Floats<4, false>, true>(),
    dots<Floats<4, false>, false>(),
    dots<Floats<4, true>, true>(),
    dots<Floats<4, true>, false>(),
    dots<Floats<8, true>, true>(),
    dots<Floats<8, true>, false>(),
#endif
};
#endif

}  // namespace

JAXCOLL_DEFINE_ISA(kKernels, " lanes");

}  // namespace jaxcoll::kernels::JAXCOLL_ISA::lanes
