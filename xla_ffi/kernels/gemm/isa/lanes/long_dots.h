// The loop for the fewest rows of `a` with an (n, k) weight, which is what decoding a token
// takes. Here a lane is 16 bytes of one column. Adding up the words of four vectors costs less than
// transposing them, and the scales need no transposing at all.
#pragma once

#include <utility>

#include "kernels/gemm/isa/lanes/rows.h"

namespace jaxcoll::kernels::JAXCOLL_ISA::lanes {

inline constexpr int64_t kChunkBytes = 4 * kVectorBytes;  // of a column
// Far-apart columns that are read side by side; see stream_dots().
inline constexpr int kStreams = ColumnScales::kSlots;

// Lane 4 * b + i gets the sum of the b-th 16 bytes of x[i].
template <class V, class Plus>
JAXCOLL_INLINE V add_up_blocks(const V (&x)[4], const Plus& plus) {
  const auto halve = [&](V first, V second) __attribute__((always_inline)) {
    U32 low, high;
    zip<4>(U32(first), U32(second), low, high);
    return plus(V(low), V(high));
  };
  return halve(halve(x[0], x[2]), halve(x[1], x[3]));
}

// Each 16 bytes of a column are one stretch.
template <class Arithmetic>
class LongDots {
 public:
  static constexpr int64_t kStretch = 128 / Arithmetic::kBits;
  // Each multiply loads a vector of `a`, which must fit the L1 cache, and each row takes registers.
  static constexpr int64_t kMaxRows = kLanes == 16 && kIsFor<Arithmetic, DType::kS8> ? 4 : 2;

  static void decode_a(const Work& w) {
    Scratch memory;
    const Work by_rows = {w.p,         w.blocking,    w.unpack, w.rows, w.columns,
                          w.stretches, w.a_stretches, memory,   w.sums};
    decode_rows<Arithmetic, 1>(by_rows);
    const DecodedRows<Arithmetic> rows(by_rows);
    const int64_t count = ceil_div(w.stretches.count, kLanes) * w.p.m;
    const int64_t words = ceil_div(w.p.k, kStep) * kStepWords<Arithmetic>;
    auto* const chunks = w.a.reserve<Chunk>(count);
    __builtin_memset(static_cast<void*>(chunks), 0, count * sizeof(Chunk));
    for (int64_t i = 0; i < w.p.m; ++i) {
      const uint32_t* const parts = rows.parts({i, i + 1}, *w.stretches.first);
      const RowTerms* const terms = rows.terms({i, i + 1}, *w.stretches.first);
      for (int64_t s = 0; s < w.stretches.count; ++s) {
        Chunk& chunk = chunks[s / kLanes * w.p.m + i];
        const int64_t vector = s % kLanes / (kLanes / 4);
        const int64_t block = s % (kLanes / 4);
        for (int64_t word = 4 * s; word < lesser(4 * s + 4, words); ++word) {
          JAXCOLL_UNROLL
          for (int part = 0; part < kParts; ++part) {
            chunk.parts[vector][part][word % kLanes] = parts[word * kParts + part];
          }
        }
        if (s % kLanes == 0) chunk.first_block = w.stretches.first[s].b_block;
        chunk.starts[4 * block + vector] = terms[s].start;
        chunk.factors[4 * block + vector] = terms[s].factor;
        chunk.blocks[4 * block + vector] = w.stretches.first[s].b_block - chunk.first_block;
      }
    }
  }

  static void multiply(const Work& w, const Block& block) {
    [&]<int... kLess>(std::integer_sequence<int, kLess...>) {
      ((w.p.m == kLess + 1 ? multiply_rows<kLess + 1>(w, block) : void()), ...);
    }(std::make_integer_sequence<int, kMaxRows>());
  }

 private:
  static constexpr int kParts = Arithmetic::kParts;
  static constexpr int64_t kBytesAhead = 1536;

  // What one row of `a` brings to four vectors of a column. Decoded `a` is by chunk, then by row.
  struct Chunk {
    U32 parts[4][kParts];
    U32 starts;  // these three are by lane, as add_up_blocks() leaves them
    F32 factors;
    U32 blocks;  // of the scales of `b`, from the first
    int64_t first_block;
  };

  template <int kRows>
  JAXCOLL_INLINE static void add_chunk(const Arithmetic& arithmetic, const Chunk* a,
                                       const std::byte* in, const float* scales, bool has_blocks,
                                       F32 (&totals)[kRows]) {
    S32 sums[kRows][4];
    JAXCOLL_UNROLL
    for (int v = 0; v < 4; ++v) {
      if (v * kVectorBytes % kCacheLine == 0)
        prefetch<2>(reinterpret_cast<uintptr_t>(in) + v * kVectorBytes + kBytesAhead);
      U32 word = load<U32>(in + v * kVectorBytes);
      keep_in_register(word);
      JAXCOLL_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const U32 b = arithmetic.part(word, part);
        JAXCOLL_UNROLL
        for (int i = 0; i < kRows; ++i) {
          if (part == 0) sums[i][v] = Arithmetic::product(b, a[i].parts[v][part]);
          if (part > 0) Arithmetic::add(sums[i][v], b, a[i].parts[v][part]);
        }
      }
    }
    F32 values[kRows];
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      S32 sum = add_up_blocks(sums[i], [](S32 x, S32 y) { return Arithmetic::plus(x, y); });
      if (Arithmetic::kHasOffset) sum = Arithmetic::plus(sum, S32(a[i].starts));
      values[i] = Arithmetic::total(sum);
    }
    if (!has_blocks) {
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) totals[i] = mul_add(values[i], a[i].factors, totals[i]);
      return;
    }
    const F32 of_blocks = permute(load<F32>(scales + a->first_block), a->blocks);
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i)
      totals[i] = mul_add(values[i] * a[i].factors, of_blocks, totals[i]);
  }

  template <int kRows>
  static void multiply_rows(const Work& w, const Block& block) {
    const Gemm& p = w.p;
    const Arithmetic arithmetic(p.b.type);
    const Chunk* const chunks = w.a.data<Chunk>();
    const int64_t bytes = ceil_div(w.stretches.count, kLanes) * kChunkBytes;
    // The last streams may overlap, and then compute the same bits twice.
    const int64_t length = ceil_div(block.columns.size(), kStreams);
    int64_t starts[kStreams];
    for (int s = 0; s < kStreams; ++s) {
      starts[s] = lesser(block.columns.begin + s * length, block.columns.end - length);
    }
    // A column's last chunk reaches into the next, whose codes the zeros of decoded `a` cancel.
    Scratch memory;
    const std::byte* last = block.b.at(0, p.n - 1);
    if (block.columns.end == p.n && bytes > block.b.stride) {
      last = static_cast<std::byte*>(
          __builtin_memcpy(memory.reserve<std::byte>(bytes), last, block.b.stride));
    }
    ColumnScales column_scales(w.unpack, p, w.stretches);
    // A single scale can wait for the column's total.
    const Range blocks = w.stretches.b_blocks();
    const bool has_blocks = blocks.size() > 1;
    for (int64_t step = 0; step < length; ++step) {
      const std::byte* in[kStreams];
      const float* scales[kStreams];
      JAXCOLL_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const int64_t j = starts[s] + step;
        in[s] = j + 1 == p.n ? last : block.b.data + j * block.b.stride;
        scales[s] = column_scales.of(j, s);
      }
      F32 totals[kStreams][kRows];
      clear(totals);
      const Chunk* a = chunks;
      for (int64_t at = 0; at < bytes; at += kChunkBytes, a += kRows) {
        JAXCOLL_UNROLL
        for (int s = 0; s < kStreams; ++s) {
          asm("" : "+r"(a));  // or the compiler holds `a` in registers, until it has to spill
          add_chunk(arithmetic, a, in[s] + at, scales[s], has_blocks, totals[s]);
        }
      }
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const F32 sums = add_up_blocks({totals[0][i], totals[1][i], totals[2][i], totals[3][i]},
                                       [](F32 x, F32 y) { return x + y; });
        float lanes[kLanes];
        store(lanes, sums);
        Vector<float, 16> four = {};
        JAXCOLL_UNROLL
        for (int64_t lane = 0; lane < kLanes; lane += 4)
          four += load<Vector<float, 16>>(lanes + lane);
        JAXCOLL_UNROLL
        for (int s = 0; s < kStreams; ++s) {
          p.c[i * p.n + starts[s] + step] =
              has_blocks ? four[s] : four[s] * scales[s][blocks.begin];
        }
      }
    }
  }
};

}  // namespace jaxcoll::kernels::JAXCOLL_ISA::lanes
