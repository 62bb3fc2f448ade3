// Collects the inner loops for one kind of word. The tables are constants, so loading the library
// runs none of this file's code.
#include "kernels/gemm/isa/avx512/decode.h"
#include "kernels/gemm/isa/avx512/dots.h"
#include "kernels/gemm/isa/avx512/tiles.h"

namespace jaxcoll::kernels::JAXCOLL_PATH {
namespace {

// The AVX2 loops are as fast at decoding 8 bits to f32.
template <DType kType>
constexpr decltype(WordDecoder::dots) dots() {
  if constexpr (kPerWord == 2 || kSize<kType> > 1) return multiply_dots<kType>;
  return nullptr;
}

template <DType kType>
const WordDecoder* decoder_of() {
  if constexpr (kHolds<kType>) {
    static constexpr WordDecoder kDecoder = {decode_row<kType>, multiply_decoding<kType>,
                                             decode_transposed_panel<kType>, dots<kType>()};
    return &kDecoder;
  }
  return nullptr;
}

const WordDecoder* decoder(DType type) {
  switch (type) {
    case DType::kS8:
      return decoder_of<DType::kS8>();
    case DType::kF8E4M3FN:
      return decoder_of<DType::kF8E4M3FN>();
    case DType::kF8E5M2:
      return decoder_of<DType::kF8E5M2>();
    case DType::kF16:
      return decoder_of<DType::kF16>();
    case DType::kBF16:
      return decoder_of<DType::kBF16>();
    case DType::kF32:
      return decoder_of<DType::kF32>();
    default:
      return nullptr;
  }
}

}  // namespace

constinit const WordLoops kLoops = {kPerWord, decoder, multiply};

}  // namespace jaxcoll::kernels::JAXCOLL_PATH
