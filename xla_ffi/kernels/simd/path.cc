// Collects one path's inner loops. The tables are constants, so loading the library runs none of
// this file's code.
#include "kernels/path.h"

#include "kernels/gemm/isa/simd/pack.h"
#include "kernels/gemm/isa/simd/slabs.h"
#include "kernels/gemm/isa/simd/stream.h"
#include "kernels/gemm/isa/simd/strips.h"
#include "kernels/gemm/isa/simd/tiles.h"
#include "kernels/reduce/fold.h"

namespace jaxcoll::kernels::JAXCOLL_PATH {
namespace {

static_assert(kPanel <= kMaxPanel);

template <DType kType>
constexpr ByRows<Tiles&> kTiles = {multiply_tiles<kType, 1>, multiply_tiles<kType, 2>,
                                   multiply_tiles<kType, 3>, multiply_tiles<kType, 4>,
                                   multiply_tiles<kType, 5>, multiply_tiles<kType, 6>};

template <DType kType>
constexpr ByRows<const Strips&> strips() {
  if constexpr (kSize<kType> == 1) {
    static_assert(kMinSlabRows == 3);
    return {multiply_byte_strips<kType, 1>, multiply_byte_strips<kType, 2>};
  } else {
    return {multiply_strips<kType, 1>, multiply_strips<kType, 2>, multiply_strips<kType, 3>,
            multiply_strips<kType, 4>, multiply_strips<kType, 5>, multiply_strips<kType, 6>};
  }
}

template <DType kType>
constexpr decltype(Decoder::slab) slab() {
  if constexpr (kSize<kType> == 1) return Slab<kType>::multiply;
  return nullptr;
}

template <DType kType>
constexpr ByRows<const Dots&> kDots = {multiply_dots<kType, 1>, multiply_dots<kType, 2>,
                                       multiply_dots<kType, 3>, multiply_dots<kType, 4>,
                                       multiply_dots<kType, 5>, multiply_dots<kType, 6>};

template <DType kType>
constexpr Decoder kDecoder = {
    .row = decode_row<kType>,
    .transpose = transpose<kSize<kType>>,
    .to_f32 = panels_to_f32<kType>,
    .compact_gain = kHalfGain<kType>,
    .to_compact = panels_to_compact<kType>,
    .compact_tiles = kTiles<kCompact<kType>>,
    .streamed_gain = kGain<kType>,
    .strips = strips<kType>(),
    .dots = kDots<kType>,
    .slab = slab<kType>(),
};

const Decoder& decoder(DType type) {
  switch (type) {
    case DType::kS8:
      return kDecoder<DType::kS8>;
    case DType::kF8E4M3FN:
      return kDecoder<DType::kF8E4M3FN>;
    case DType::kF8E5M2:
      return kDecoder<DType::kF8E5M2>;
    case DType::kF16:
      return kDecoder<DType::kF16>;
    case DType::kBF16:
      return kDecoder<DType::kBF16>;
    case DType::kF32:
      return kDecoder<DType::kF32>;
    default:
      __builtin_trap();  // excluded by is_gemm_operand
  }
}

}  // namespace

constinit const Path kPath = {
    .lanes = kLanes,
    .panel = kPanel,
    .decoder = decoder,
    .f32_tiles = kTiles<DType::kF32>,
    .amplify = amplify,
    .deal = deal,
    .reduce = reduce,
    .finish = finish,
};

}  // namespace jaxcoll::kernels::JAXCOLL_PATH
