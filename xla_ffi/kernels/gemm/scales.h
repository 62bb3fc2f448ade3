// Where an operand's scales change, and how the loops get at them.
#pragma once

#include "kernels/gemm/geometry.h"
#include "kernels/gemm/scratch.h"

namespace jaxcoll::kernels {

// A part of K over which the scales do not change.
struct Stretch {
  Range depth;
  int64_t a_inner;  // as in Scale
  int64_t b_inner;
  int64_t padded_begin;  // where it starts if each earlier one is padded to Blocking::padding
};

// Adjacent ones, in order.
struct Stretches {
  const Stretch* first;
  int64_t count;

  JAXCOLL_ALWAYS_INLINE const Stretch* begin() const { return first; }
  JAXCOLL_ALWAYS_INLINE const Stretch* end() const { return first + count; }
  JAXCOLL_ALWAYS_INLINE Range depth() const {
    return {first->depth.begin, first[count - 1].depth.end};
  }

  // Those that overlap `depth`.
  Stretches over(Range depth) const;
};

inline constexpr float kUnscaled = 1;

// The scales of one row of `a` or column of `b`, to be indexed by a stretch's `inner`.
JAXCOLL_ALWAYS_INLINE const float* scales_of(const Scale& scale, int64_t i) {
  if (!scale.values) return &kUnscaled;
  return scale.outer ? scale.values + scale.outer[i] : scale.values;
}

// Lists the scales of `a` by stretch, `stride` apart, and by row.
void list_row_factors(const Scale& scale, Range rows, Stretches stretches, int64_t stride,
                      float* out);

// How the scales of neighbouring columns lie in memory.
enum class ColumnOrder : uint8_t { kAdjacent, kSorted, kAny };

ColumnOrder column_order(const Gemm& p);

// Lays the scales of some columns of `b` side by side. `readable` factors may be read, of which
// those past the columns mean nothing. Results last until the next call.
class ColumnFactors {
 public:
  ColumnFactors(const Scale& scale, ColumnOrder order, Range columns, int64_t readable);
  ~ColumnFactors();

  JAXCOLL_ALWAYS_INLINE const float* of(const Stretch& stretch) {
    if (!last_ || stretch.b_inner != last_inner_) {
      last_ = gather(stretch.b_inner, spare_.reserve<float>(readable_));
      last_inner_ = stretch.b_inner;
    }
    return last_;
  }
  const float* const* of_each(Stretches stretches);

 private:
  // Points into the caller's scales if they already lie that way, and else fills `spare`.
  const float* gather(int64_t inner, float* spare) const;

  const Scale& scale_;
  const ColumnOrder order_;
  const Range columns_;
  const int64_t readable_;
  Scratch spare_;
  const float* last_ = nullptr;
  int64_t last_inner_ = 0;
};

}  // namespace jaxcoll::kernels
