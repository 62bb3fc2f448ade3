#include "kernels/gemm.h"

#include <vector>

#include "kernels/minifloat.h"

namespace jaxcoll {
namespace {

float element(const Operand& x, int64_t at, int64_t i, int64_t k) {
  const auto* bytes = static_cast<const uint8_t*>(x.data);
  const auto* halves = static_cast<const uint16_t*>(x.data);
  float v = 0;
  switch (x.type) {
    case DType::kF32:
      v = static_cast<const float*>(x.data)[at];
      break;
    case DType::kBF16:
      v = widen_bf16(halves[at]);
      break;
    case DType::kF16:
      v = widen<5, 10, true>(halves[at]);
      break;
    case DType::kF8E4M3FN:
      v = widen<4, 3, false>(bytes[at]);
      break;
    case DType::kF8E5M2:
      v = widen<5, 2, true>(bytes[at]);
      break;
    default:
      v = static_cast<int8_t>(bytes[at]);
  }
  const Scale& s = x.scale;
  return s.values ? v * s.values[(s.outer ? s.outer[i] : 0) + (s.inner ? s.inner[k] : 0)] : v;
}

}  // namespace

bool is_gemm_operand(DType type) {
  return type == DType::kS8 || (type >= DType::kF8E4M3FN && type <= DType::kF32);
}

void gemm(const Gemm& p, const Team& /*team*/) {
  std::fill_n(p.c, p.m * p.n, 0.0f);
  std::vector<float> row(p.n);
  for (int64_t k = 0; k < p.k; ++k) {
    for (int64_t j = 0; j < p.n; ++j)
      row[j] = element(p.b, p.transpose_b ? j * p.k + k : k * p.n + j, j, k);
    for (int64_t i = 0; i < p.m; ++i) {
      const float a = element(p.a, i * p.k + k, i, k);
      for (int64_t j = 0; j < p.n; ++j) p.c[i * p.n + j] += a * row[j];
    }
  }
}

}  // namespace jaxcoll
