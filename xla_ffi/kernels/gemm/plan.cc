#include "kernels/gemm/plan.h"

#include <algorithm>
#include <span>
#include <stdexcept>

#include "kernels/gemm/magnitudes.h"

namespace jaxcoll::kernels {
namespace {

// With shorter stretches on average, scaling the elements is faster than scaling the sums.
constexpr int64_t kMinMeanDepth = 16;

// Cuts K wherever one of the two scales changes.
Stretches cut_at_changes(int64_t depth, const Scale& a_scale, const Scale& b_scale,
                         Scratch& memory) {
  const int64_t* const a = a_scale.values ? a_scale.inner : nullptr;
  const int64_t* const b = b_scale.values ? b_scale.inner : nullptr;
  const auto for_each_change = [&](const auto& body) {
    for (int64_t k = 1; (a || b) && k < depth; ++k) {
      if ((a && a[k] != a[k - 1]) || (b && b[k] != b[k - 1])) body(k);
    }
  };
  int64_t count = 1;
  for_each_change([&](int64_t) { ++count; });
  Stretch* last = memory.reserve<Stretch>(count);
  *last = {{0, depth}, a ? a[0] : 0, b ? b[0] : 0, 0};
  for_each_change([&](int64_t k) {
    last->depth.end = k;
    *++last = {{k, depth}, a ? a[k] : 0, b ? b[k] : 0, 0};
  });
  return {memory.data<Stretch>(), count};
}

}  // namespace

Plan::Plan(const Path& path, const Gemm& problem)
    : path_(path),
      p_(problem),
      order_(column_order(problem)),
      a_stretches_(cut_at_changes(problem.k, problem.a.scale, {}, a_memory_)) {
  for (const Isa* isa : path.isas) {
    for (const Kernel& kernel : std::span(isa->kernels, isa->kernel_count)) {
      if (!kernel.suits(p_)) continue;
      isa_ = isa;
      kernel_ = &kernel;
      blocking_ = kernel.blocking(p_);
      if (!fit_scales()) continue;
      cut_for_blocks();
      return;
    }
  }
  throw std::logic_error("a vector path must end with a kernel that takes every problem");
}

bool Plan::fit_scales() {
  const Scaling scaling = kernel_->scaling;
  stretches_ = cut_at_changes(p_.k, scaling == Scaling::kSums ? p_.a.scale : Scale{}, p_.b.scale,
                              changes_memory_);
  const auto is_aligned = [&](const Stretch& s) {
    return s.depth.begin % blocking_.alignment == 0;
  };
  if (!std::ranges::all_of(stretches_, is_aligned)) return false;
  switch (scaling) {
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
  if (!in_range_) in_range_ = can_scale_sums(*path_.reduce, p_, a_stretches_, stretches_);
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
      *next = {whole.depth.part(k, boundary - k), whole.a_inner, whole.b_inner, padded};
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
  return {p_, blocking_, order_, rows, columns, stretches_.over(pass), a_stretches_, a, sums};
}

}  // namespace jaxcoll::kernels
