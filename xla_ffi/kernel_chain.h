// For the benchmark: a chain of products with nothing around the kernel. They are planned ahead,
// but for their slices.
#pragma once

#include <nanobind/ndarray.h>

#include <deque>
#include <tuple>
#include <vector>

#include "cpu/os/workers.h"
#include "kernels/gemm/drivers.h"
#include "protocol/error.h"

namespace jaxcoll {

// Each of `rows` becomes the one before it times the next weight, which has a scale for each
// column.
class KernelChain {
 public:
  template <typename T>
  using Matrix = nanobind::ndarray<T, nanobind::ndim<2>, nanobind::c_contig, nanobind::device::cpu>;
  using Weight = std::tuple<Matrix<const int8_t>, Matrix<const float>>;

  KernelChain(const Matrix<float>& rows, std::vector<Weight> weights)
      : rows_(rows), weights_(std::move(weights)) {
    const size_t n = rows.shape(1);
    const auto size = static_cast<int64_t>(n);
    for (size_t step = 0; step + 1 < rows.shape(0); ++step) {
      const auto& [codes, scales] = weights_.at(step);
      if (n == 0 || codes.size() != n * n || scales.size() != n) throw Error("the sizes differ");
      const Operand a{rows.data() + step * n, DType::kF32, {}};
      const Operand b{codes.data(), DType::kS8, {scales.data(), DType::kF32, {1, 1}}};
      const Gemm product{1, size, size, a, b, false, rows.data() + (step + 1) * n};
      // A plan depends on the values, so each step runs before the next is planned.
      kernels::run_plan(plans_.emplace_back(kernels::current_path(), product), make_team(1));
    }
  }
  KernelChain(const KernelChain&) = delete;
  KernelChain& operator=(const KernelChain&) = delete;

  void run(int threads) const {
    const Team team = make_team(std::max(threads, 1));
    for (const kernels::Plan& plan : plans_) kernels::run_plan(plan, team);
  }

 private:
  const Matrix<float> rows_;
  const std::vector<Weight> weights_;
  std::deque<kernels::Plan> plans_;
};

}  // namespace jaxcoll
