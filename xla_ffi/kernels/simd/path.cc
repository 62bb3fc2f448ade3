// Collects one path's inner loops. The tables are constants, so loading the library runs none of
// this file's code.
#include "kernels/path.h"

#include "kernels/simd/fold.h"
#include "kernels/simd/multiply.h"
#include "kernels/simd/pack.h"

namespace jaxcoll::kernels::JAXCOLL_PATH {
namespace {

static_assert(kPanel <= kMaxPanel);

template <DType kType>
constexpr void (*kToF16)(const Panels&) = nullptr;
template <>
constexpr auto kToF16<DType::kF8E4M3FN> = panels_to_f16<DType::kF8E4M3FN>;
template <>
constexpr auto kToF16<DType::kF8E5M2> = panels_to_f16<DType::kF8E5M2>;

template <DType kType>
constexpr Decoder kDecoder = {
    .gain = kGain<kType>,
    .row = decode_row<kType>,
    .to_f32 = panels_to_f32<kType>,
    .to_f16 = kToF16<kType>,
    .transpose = transpose<kSize<kType>>,
    .strips = {multiply_strips<kType, 1>, multiply_strips<kType, 2>, multiply_strips<kType, 3>,
               multiply_strips<kType, 4>, multiply_strips<kType, 5>, multiply_strips<kType, 6>},
    .dots = {multiply_dots<kType, 1>, multiply_dots<kType, 2>, multiply_dots<kType, 3>,
             multiply_dots<kType, 4>, multiply_dots<kType, 5>, multiply_dots<kType, 6>},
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
    .f32_tiles = {multiply_tiles<DType::kF32, 1>, multiply_tiles<DType::kF32, 2>,
                  multiply_tiles<DType::kF32, 3>, multiply_tiles<DType::kF32, 4>,
                  multiply_tiles<DType::kF32, 5>, multiply_tiles<DType::kF32, 6>},
    .f16_tiles = {multiply_tiles<DType::kF16, 1>, multiply_tiles<DType::kF16, 2>,
                  multiply_tiles<DType::kF16, 3>, multiply_tiles<DType::kF16, 4>,
                  multiply_tiles<DType::kF16, 5>, multiply_tiles<DType::kF16, 6>},
    .amplify = amplify,
    .reduce = reduce,
    .finish = finish,
};

}  // namespace jaxcoll::kernels::JAXCOLL_PATH
