// The kernels that decode `b` as they read it.
#pragma once

#include "kernels/gemm/isa/simd/slabs.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

// Slabs pass through f16, and the other loops decode straight to f32.
template <bool kForSlabs>
void decode_all_of_a(const Work& w) {
  const float gain = with_type(
      w.p.b.type, []<DType kType>() { return kForSlabs ? kHalfGain<kType> : kGain<kType>; });
  const int64_t stride = padded_stride(w.p.k);
  // Slabs read whole steps from wherever a stretch starts.
  decode_rows(w, w.rows, {0, w.p.k}, gain, w.a.reserve<float>(w.p.m * stride + kTileStep), stride);
}

// Calls body(rows) for one tile of rows, or for two that both have more than two.
template <class Body>
JAXCOLL_INLINE void for_each_tile(int64_t m, const Body& body) {
  if (m <= kTileRows) return body(Range{0, m});
  body(Range{0, m / 2});
  body(Range{m / 2, m});
}

inline void stream_dots(const Work& w, const Block& block) {
  using Loop = void (*)(const Dots&);
  constexpr int64_t kPrefetchBytes = 1536;
  const Gemm& p = w.p;
  const Loop* const by_rows = with_type(p.b.type, []<DType kType>() {
    static constexpr Loop kLoops[kTileRows] = {multiply_dots<kType, 1>, multiply_dots<kType, 2>,
                                               multiply_dots<kType, 3>, multiply_dots<kType, 4>,
                                               multiply_dots<kType, 5>, multiply_dots<kType, 6>};
    return kLoops;
  });
  // A second tile of rows must find the columns still in cache.
  const int64_t step = p.m <= kTileRows ? block.columns.size() : 6;
  Dots dots = {};
  dots.a_stride = padded_stride(p.k);
  dots.b_stride = b_stride(p);
  dots.c_stride = p.n;
  // Whole columns, since a long one is read in several passes.
  const int64_t along_stream = 1 + kPrefetchBytes / dots.b_stride;
  const int64_t into_next_step = element_size(p.b) == 1 ? 8 : 4;
  dots.ahead = (p.m <= kTileRows ? along_stream : into_next_step) * dots.b_stride;
  for (int64_t k = 0; k < p.k; k += w.blocking.stretch) {
    dots.stretches = block.stretches.over({k, k + w.blocking.stretch});
    dots.accumulate = k > 0;
    ColumnScales scales(w.unpack, p, dots.stretches);
    dots.scales = &scales;
    for (int64_t j = block.columns.begin; j < block.columns.end; j += step) {
      dots.b = block.b.at(0, j);
      dots.columns = block.columns.part(j, step).size();
      dots.first_column = j;
      for_each_tile(p.m, [&](Range rows) {
        dots.a = w.a.data<float>() + rows.begin * dots.a_stride;
        dots.c = p.c + rows.begin * p.n + j;
        by_rows[rows.size() - 1](dots);
      });
    }
  }
}

inline int64_t strip_width(const Gemm& p) { return strip_vectors(element_size(p.b), p.m) * kLanes; }

// Those of a (k, n) weight, which may then all fall into the same cache sets.
inline bool has_long_rows(const Gemm& p) { return b_stride(p) >= 4096; }

// The rows of a wide weight that are read side by side. More repay the sums' trips to memory, but a
// cache set holds only eight. The loops for 8-bit types take whole stretches.
inline int64_t streams_of(const Gemm& p) {
  return element_size(p.b) == 1 ? INT64_MAX : p.m < 4 || has_long_rows(p) ? 8 : 16;
}

// Takes one stretch of a (k, n) weight at a time, so that each of its rows is read in one go.
// multiply(strips) covers all rows of `a`, and gets up to `step` strips.
template <class Multiply>
JAXCOLL_INLINE void sweep_strips(const Work& w, const Block& block, int64_t step, float* partial,
                                 const Multiply& multiply) {
  const Gemm& p = w.p;
  const Range columns = block.columns;
  const int64_t width = strip_width(p);
  // A ragged last strip reaches back over columns that are already done, into sums of its own.
  const int64_t count = columns.size() / width;
  const int64_t whole = count * width;
  const Range read = {lesser(columns.begin, columns.end - width), columns.end};
  auto* const sums = w.sums.reserve<float>(p.m * (whole + width));
  __builtin_memset(sums, 0, p.m * (whole + width) * kFloatBytes);
  ColumnFactors column_factors(w.unpack, p.b.scale, 1);

  Strips strips = {};
  strips.a_stride = padded_stride(p.k);
  strips.b_stride = b_stride(p);
  strips.sums_stride = p.m * width;
  strips.partial = partial;
  for (const Stretch& stretch : block.stretches) {
    const float* const factors = column_factors.of(read, {&stretch, 1}).data;
    for_each_turn(stretch.depth, streams_of(p), [&](int64_t first, int64_t depth, int64_t spacing) {
      strips.depth = depth;
      strips.spacing = spacing;
      const auto add = [&](int64_t column, int64_t adjacent, int64_t slot) {
        strips.a = w.a.data<float>() + first;
        strips.b = block.b.at(first, column);
        strips.count = adjacent;
        strips.factors = factors + (column - read.begin);
        strips.sums = sums + slot * p.m;
        multiply(strips);
      };
      for (int64_t done = 0; done < count; done += step) {
        add(columns.begin + done * width, lesser(step, count - done), done * width);
      }
      if (whole < columns.size()) add(columns.end - width, 1, whole);
    });
  }

  for (int64_t j = 0; j < columns.size(); j += width) {
    const int64_t fresh = lesser(width, columns.size() - j);
    for (int64_t i = 0; i < p.m; ++i) {
      __builtin_memcpy(p.c + i * p.n + columns.begin + j, sums + j * p.m + (i + 1) * width - fresh,
                       fresh * kFloatBytes);
    }
  }
}

inline void stream_slabs(const Work& w, const Block& block) {
  const auto multiply = with_type(w.p.b.type, []<DType kType>() {
    void (*loop)(const Strips&, int64_t) = nullptr;
    if constexpr (kSize<kType> == 1) loop = Slab<kType>::multiply;
    return loop;
  });
  sweep_strips(w, block, w.p.n, nullptr, [&](const Strips& strips) { multiply(strips, w.p.m); });
}

inline void stream_strips(const Work& w, const Block& block) {
  using Loop = void (*)(const Strips&);
  const Gemm& p = w.p;
  const Loop* const by_rows = with_type(p.b.type, []<DType kType>() -> const Loop* {
    if constexpr (kSize<kType> == 1) {
      static constexpr Loop kLoops[kMinSlabRows - 1] = {multiply_byte_strips<kType, 1>,
                                                        multiply_byte_strips<kType, 2>};
      return kLoops;
    } else {
      static constexpr Loop kLoops[kTileRows] = {
          multiply_strips<kType, 1>, multiply_strips<kType, 2>, multiply_strips<kType, 3>,
          multiply_strips<kType, 4>, multiply_strips<kType, 5>, multiply_strips<kType, 6>};
      return kLoops;
    }
  });
  const int64_t width = strip_width(p);
  Scratch partial;
  if (element_size(p.b) == 1) {
    const int64_t count = p.m * greater(block.columns.size(), width);
    __builtin_memset(partial.reserve<float>(count), 0, count * kFloatBytes);
  }
  // A second tile of rows must find the columns still in cache.
  const int64_t step = p.m <= kTileRows ? p.n : 128 / width;
  sweep_strips(w, block, step, partial.data<float>(), [&](Strips& strips) {
    for_each_tile(p.m, [&](Range rows) {
      strips.a += rows.begin * strips.a_stride;
      strips.sums += rows.begin * width;
      by_rows[rows.size() - 1](strips);
    });
  });
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
