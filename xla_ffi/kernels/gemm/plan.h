// Chooses the kernel for a problem.
#pragma once

#include <optional>
#include <string>

#include "kernels/gemm/kernel.h"
#include "kernels/paths.h"

namespace jaxcoll::kernels {

class Plan {
 public:
  // Takes the first kernel of the path that suits the problem, which must not be empty, and its
  // scales. With `scales_elements`, no sum is scaled.
  Plan(const Path& path, const Gemm& problem, bool scales_elements = false);
  // The same kernel for a slice of K, whose product goes to `c`.
  Plan(const Plan& whole, Range depth, float* c);

  const Path& path() const { return path_; }
  const Gemm& problem() const { return p_; }
  const UnpackLoops& unpack() const { return *path_.unpack; }
  bool needs_unpacking() const { return is_packed(p_.b) && !kernel_->reads_packed; }
  const Kernel& kernel() const { return *kernel_; }
  const Blocking& blocking() const { return blocking_; }

  // Such as "amx blocked tiles".
  std::string name() const;

  Work work(Range rows, Range columns, Range pass, Scratch& a, Scratch& sums) const;

 private:
  // Ends a stretch wherever a scale changes that the kernel applies after `a` is decoded.
  void cut_at_scales();
  // Whether the kernel can work with those stretches and scales.
  bool fit_scales();
  bool are_sums_in_range();
  const Gemm& as_the_kernel_sees_it() const { return needs_unpacking() ? unpacked_ : p_; }
  void cut_for_blocks();

  const Path& path_;
  const Gemm p_;
  const Gemm unpacked_;
  const Isa* isa_ = nullptr;
  const Kernel* kernel_ = nullptr;
  Blocking blocking_ = {};
  Scratch a_memory_;
  Scratch changes_memory_;
  Scratch memory_;
  const Stretches a_stretches_;
  Stretches stretches_ = {};
  std::optional<bool> in_range_;
};

}  // namespace jaxcoll::kernels
