#include "kernels/gemm/plan.h"

#include <algorithm>
#include <span>
#include <stdexcept>

#include "kernels/gemm/magnitudes.h"

namespace jaxcoll::kernels {
namespace {

// With shorter stretches on average, scaling the elements is faster than scaling the sums.
constexpr int64_t kMinMeanDepth = 16;

// The loops multiply a 4-bit code's units, so the scale takes the value of one.
Gemm with_unit_in_scale(Gemm p) {
  Scale& scale = p.b.scale;
  if (bits_of(p.b) == 4) scale.factor *= format_of(p.b.type).unit();
  if (!scale.values && scale.factor != 1) scale.values = &kUnscaled;
  return p;
}

// A code less its zero point may need nine bits, which a bf16 has.
Gemm unpacked(Gemm p) {
  p.b.data = nullptr;
  p.b.type = p.b.scale.zero_points ? DType::kBF16 : DType::kS8;
  return p;
}

Gemm sliced(Gemm p, Range depth, float* c) {
  p.a.data = a_at(p, 0, depth.begin);
  p.b.data = stored_weights(p).at(depth.begin, 0);
  p.a.scale.inner = p.a.scale.inner.from(depth.begin);
  p.b.scale.inner = p.b.scale.inner.from(depth.begin);
  p.other_k = p.k - depth.size();
  p.k = depth.size();
  p.c = c;
  return p;
}

}  // namespace

Plan::Plan(const Path& path, const Gemm& problem, bool scales_elements)
    : path_(path),
      p_(with_unit_in_scale(problem)),
      unpacked_(unpacked(p_)),
      a_stretches_(cut_at_changes(problem.k, problem.a.scale, {}, a_memory_)) {
  if (scales_elements) in_range_ = false;
  for (const Isa* isa : path.isas) {
    for (const Kernel& kernel : std::span(isa->kernels, isa->kernel_count)) {
      isa_ = isa;
      kernel_ = &kernel;
      if (needs_unpacking() && kernel.driver != Driver::kBlocked) continue;
      if (!kernel.suits(as_the_kernel_sees_it())) continue;
      blocking_ = kernel.blocking(as_the_kernel_sees_it());
      cut_at_scales();
      if (!fit_scales()) continue;
      cut_for_blocks();
      return;
    }
  }
  throw std::logic_error("a vector path must end with a kernel that takes every problem");
}

Plan::Plan(const Plan& whole, Range depth, float* c)
    : path_(whole.path_),
      p_(sliced(whole.p_, depth, c)),
      unpacked_(unpacked(p_)),
      isa_(whole.isa_),
      kernel_(whole.kernel_),
      blocking_(kernel_->blocking(as_the_kernel_sees_it())),
      a_stretches_(cut_at_changes(p_.k, p_.a.scale, {}, a_memory_)) {
  cut_at_scales();
  cut_for_blocks();
}

void Plan::cut_at_scales() {
  const Scale& a = kernel_->scaling == Scaling::kSums ? p_.a.scale : Scale{};
  stretches_ = cut_at_changes(p_.k, a, p_.b.scale, changes_memory_);
}

bool Plan::fit_scales() {
  const auto is_aligned = [&](const Stretch& s) {
    return (s.depth.begin & (blocking_.alignment - 1)) == 0;
  };
  if (!std::ranges::all_of(stretches_, is_aligned)) return false;
  switch (kernel_->scaling) {
    case Scaling::kElements:
      return true;
    case Scaling::kElementsOfA:  // an 8-bit decoder's gain acts like a scale
      return (!p_.b.scale.values && element_size(p_.b) > 1) || are_sums_in_range();
    case Scaling::kSums:
      if (!p_.a.scale.values && !p_.b.scale.values) return true;
      return stretches_.count <= ceil_div(p_.k, kMinMeanDepth) && are_sums_in_range();
  }
  return false;
}

bool Plan::are_sums_in_range() {
  if (!in_range_) in_range_ = can_scale_sums(path_, p_, a_stretches_, stretches_);
  return *in_range_;
}

void Plan::cut_for_blocks() {
  Stretch* const first = memory_.reserve<Stretch>(stretches_.count + p_.k / blocking_.stretch);
  Stretch* next = first;
  int64_t padded = 0;
  int64_t boundary = blocking_.stretch;
  for (const Stretch& whole : stretches_) {
    for (int64_t k = whole.depth.begin; k < whole.depth.end; k = next++->depth.end) {
      if (k == boundary) boundary += blocking_.stretch;
      *next = {whole.depth.part(k, boundary - k), whole.a_inner, whole.b_block, padded};
      padded += (next->depth.size() + blocking_.padding - 1) & -blocking_.padding;
    }
  }
  stretches_ = {first, next - first};
}

std::string Plan::name() const {
  const char* const driver = kernel_->driver == Driver::kStreamed ? " streamed " : " blocked ";
  return std::string(isa_->name) + driver + kernel_->name;
}

Work Plan::work(Range rows, Range columns, Range pass, Scratch& a, Scratch& sums) const {
  return {as_the_kernel_sees_it(), blocking_,    unpack(), rows, columns,
          stretches_.over(pass),   a_stretches_, a,        sums};
}

}  // namespace jaxcoll::kernels
