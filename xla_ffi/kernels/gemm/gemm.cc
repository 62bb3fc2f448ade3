#include "kernels/gemm/gemm.h"

#include <algorithm>

#include "kernels/gemm_common.h"
#include "kernels/words.h"

namespace jaxcoll {

bool is_gemm_operand(DType type) {
  return type == DType::kF32 || type == DType::kBF16 || type == DType::kF16 ||
         type == DType::kF8E4M3FN || type == DType::kF8E5M2 || type == DType::kS8;
}

void gemm(const Gemm& problem, const Team& team) {
  if (problem.m == 0 || problem.n == 0) return;
  if (problem.k == 0) {
    std::fill_n(problem.c, problem.m * problem.n, 0.0f);
    return;
  }
  const kernels::Isa& isa = kernels::current_isa();
  for (const kernels::WordLoops* loops : {isa.pairs, isa.singles}) {
    if (!loops || !loops->decoder(problem.a.type) || !loops->decoder(problem.b.type)) continue;
    if (kernels::gemm_word_dots(*loops, problem, team)) return;
    if (kernels::gemm_words(*loops, problem, team)) return;
  }
  const kernels::Path& path = *isa.path;
  if (!kernels::gemm_streamed(path, problem, team)) kernels::gemm_packed(path, problem, team);
}

}  // namespace jaxcoll
