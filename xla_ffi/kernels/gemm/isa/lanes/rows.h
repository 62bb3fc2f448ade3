// Decodes `a` into tiles of a few rows. A tile is by step, then by row, and then its parts.
#pragma once

#include "kernels/gemm/isa/lanes/arithmetic.h"

namespace jaxcoll::kernels::JAXCOLL_ISA::lanes {

// What one row of `a` brings to one stretch.
struct RowTerms {
  uint32_t start;  // of the sum, which cancels the offset of the codes
  float factor;
  float sum;  // of the row, for the zero points
};

template <class Arithmetic>
class DecodedRows {
 public:
  static constexpr int64_t kParts = kStepParts<Arithmetic>;

  explicit DecodedRows(const Work& w)
      : all_(w.stretches),
        steps_(ceil_div(all_.depth().size(), kStep)),
        parts_(w.a.reserve<uint32_t>(w.rows.size() * (steps_ * kParts + all_.count * 3))),
        terms_(reinterpret_cast<RowTerms*>(parts_ + w.rows.size() * steps_ * kParts)) {}

  // From a stretch on. A tile's rows count from the task's first.
  JAXCOLL_INLINE uint32_t* parts(Range tile, const Stretch& from) const {
    const int64_t step = (from.depth.begin - all_.depth().begin) / kStep;
    return parts_ + (tile.begin * steps_ + step * tile.size()) * kParts;
  }
  // By stretch and row.
  JAXCOLL_INLINE RowTerms* terms(Range tile, const Stretch& from) const {
    return terms_ + tile.begin * all_.count + (&from - all_.first) * tile.size();
  }

 private:
  const Stretches all_;
  const int64_t steps_;
  uint32_t* const parts_;
  RowTerms* const terms_;
};

using StepBytes = Vector<int8_t, kStep>;
using StepHalves = Vector<int16_t, kStep>;

// Puts a step's elements in the order in which the parts of a word hold their codes.
template <class Arithmetic>
JAXCOLL_INLINE void store_step(StepBytes x, StepHalves even, StepHalves odd, uint32_t* out) {
  if constexpr (Arithmetic::kBits == 4) {
    store(out, __builtin_shufflevector(x, x, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
  } else if constexpr (Arithmetic::kParts == 2) {
    store(out, __builtin_shufflevector(even, odd, 0, 1, 8, 9, 2, 3, 10, 11));
    store(out + 4, __builtin_shufflevector(even, odd, 4, 5, 12, 13, 6, 7, 14, 15));
  } else {
    store(out, x);
  }
}

// `out` and `terms` point to the row's place in a tile of `height` rows.
template <class Arithmetic>
void decode_integer_row(const Work& w, int64_t row, int64_t height, uint32_t* out,
                        RowTerms* terms) {
  const std::byte* const in = a_at(w.p, row, 0);
  const float* const scales = scales_of(w.p.a.scale, row);
  const int offset = Arithmetic::offset(w.p.b.type);
  for (const Stretch& stretch : w.stretches) {
    const Range depth = stretch.depth;
    StepHalves sums = {};
    for (int64_t k = depth.begin; k < depth.end; k += kStep) {
      StepBytes x = {};
      if (__builtin_expect(k + kStep <= depth.end, 1)) {
        x = load<StepBytes>(in + k);
      } else {
        std::byte padded[kStep] = {};
        __builtin_memcpy(padded, in + k, depth.end - k);
        x = load<StepBytes>(padded);
      }
      const StepHalves even = StepHalves(Vector<uint16_t, kStep>(x) << 8) >> 8;
      const StepHalves odd = StepHalves(x) >> 8;
      store_step<Arithmetic>(x, even, odd, out);
      out += height * kStepParts<Arithmetic>;
      sums += even + odd;
    }
    // These end as the sums of what meets the low and the high half of a lane.
    sums += __builtin_shufflevector(sums, sums, 4, 5, 6, 7, 0, 1, 2, 3);
    sums += __builtin_shufflevector(sums, sums, 1, 0, 3, 2, 5, 4, 7, 6);
    const int sum = sums[0] + sums[2];
    uint32_t start = -offset * sum;
    if constexpr (Arithmetic::kLongest < kExactDepth) {
      start = static_cast<uint16_t>(-offset * sums[0]) | static_cast<uint32_t>(-offset * sums[2])
                                                             << 16;
    }
    *terms = {start, scales[stretch.a_inner], static_cast<float>(sum)};
    terms += height;
  }
}

// Pairs each element with the fourth after it, as the halves of a word do with their codes.
inline void decode_bf16_row(const Work& w, int64_t row, int64_t height, uint32_t* out,
                            RowTerms* terms) {
  const float* const scales = scales_of(w.p.a.scale, row);
  for (const Stretch& stretch : w.stretches) {
    for (int64_t k = stretch.depth.begin; k < stretch.depth.end; k += kStep) {
      StepHalves x[2] = {};
      if (const int64_t left = stretch.depth.end - k; left >= kStep) {
        __builtin_memcpy(x, a_at(w.p, row, k), sizeof(x));
      } else {
        __builtin_memcpy(x, a_at(w.p, row, k), 2 * left);
      }
      store(out, __builtin_shufflevector(x[0], x[0], 0, 4, 1, 5, 2, 6, 3, 7));
      store(out + 4, __builtin_shufflevector(x[1], x[1], 0, 4, 1, 5, 2, 6, 3, 7));
      out += height * kStep / 2;
    }
    *terms = {0, scales[stretch.a_inner], 0};
    terms += height;
  }
}

// The scales of `a` go into its elements.
inline void decode_float_row(const Work& w, int64_t row, int64_t height, uint32_t* out) {
  const Range depth = w.stretches.depth();
  const float* const scales = scales_of(w.p.a.scale, row);
  const int64_t padded = round_up(depth.size(), kStep);
  Scratch memory;
  auto* const values = memory.reserve<float>(padded);
  for (const Stretch& stretch : w.a_stretches.over(depth)) {
    const Range own = {greater(stretch.depth.begin, depth.begin),
                       lesser(stretch.depth.end, depth.end)};
    w.unpack.widen({w.p.a.type, a_at(w.p, row, own.begin), 0, 1, own.size()},
                   scales[stretch.a_inner], values + (own.begin - depth.begin), 0);
  }
  for (int64_t k = depth.size(); k < padded; ++k) values[k] = 0;
  for (int64_t k = 0; k < padded; k += kStep) {
    __builtin_memcpy(out + k * height, values + k, kStep * kFloatBytes);
  }
}

template <class Arithmetic, int64_t kMaxRows>
void decode_rows(const Work& w) {
  const DecodedRows<Arithmetic> a(w);
  for_each_tile_of(w, kMaxRows, [&](Range tile) {
    for (int64_t i = 0; i < tile.size(); ++i) {
      const int64_t row = w.rows.begin + tile.begin + i;
      uint32_t* const out = a.parts(tile, *w.stretches.first) + i * kStepParts<Arithmetic>;
      if constexpr (kIsFor<Arithmetic, DType::kBF16>) {
        decode_bf16_row(w, row, tile.size(), out, a.terms(tile, *w.stretches.first) + i);
      } else if constexpr (kScalesSums<Arithmetic>) {
        decode_integer_row<Arithmetic>(w, row, tile.size(), out,
                                       a.terms(tile, *w.stretches.first) + i);
      } else {
        decode_float_row(w, row, tile.size(), out);
      }
    }
  });
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA::lanes
