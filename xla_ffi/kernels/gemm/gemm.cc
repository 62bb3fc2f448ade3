#include "kernels/gemm/gemm.h"

#include <algorithm>

#include "kernels/gemm/drivers.h"
#include "kernels/gemm/magnitudes.h"

namespace jaxcoll {

void gemm(const Gemm& problem, const Team& team) {
  const bool is_wide = kernels::has_full_range(problem.a) || kernels::has_full_range(problem.b);
  kernels::gemm_on(is_wide ? kernels::path_for_this_thread() : kernels::current_path(), problem,
                   team);
}

void kernels::gemm_on(const Path& path, const Gemm& problem, const Team& team) {
  if (problem.m == 0 || problem.n == 0) return;
  if (problem.k == 0) {
    std::fill_n(problem.c, problem.m * problem.n, 0.0f);
    return;
  }
  const auto run = [&](bool scales_elements) {
    run_plan(Plan(path, problem, scales_elements), team);
  };
  // An infinite scale must meet each element. Scaling a sum instead can only turn a NaN into an
  // infinity, so where the result is no larger than the scales, that is where to look first.
  const int64_t results = problem.m * problem.n;
  if (count_scales_of_b(problem) < results) return run(has_infinite_scale(problem));
  run(false);
  if (has_infinity({problem.c, DType::kF32, {}}, results) && has_infinite_scale(problem)) run(true);
}

}  // namespace jaxcoll
