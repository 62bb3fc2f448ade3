// The kernels for AVX2 and for 128-bit vectors, which multiply in f32 and take every problem.
#include "kernels/gemm/isa/simd/blocked.h"
#include "kernels/gemm/isa/simd/streamed.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {
namespace {

// With more rows, it is faster to decode `b` into panels. f32 is costly to copy and free to read
// twice.
bool can_stream(const Gemm& p, int64_t max_rows) {
  constexpr int64_t kMaxDecodedA = int64_t{1} << 20;  // floats
  return p.m <= (p.b.type == DType::kF32 ? 10 : max_rows) && p.m * p.k <= kMaxDecodedA;
}

bool suits_dots(const Gemm& p) {
  if (!p.transpose_b || !can_stream(p, kTileRows) || p.k < kPanel) return false;
  // The last step of a stretch reaches back by up to a panel.
  return p.b.scale.inner[kPanel - 1] == p.b.scale.inner[0];
}

bool suits_slabs(const Gemm& p) {
  return !p.transpose_b && element_size(p.b) == 1 && p.m >= kMinSlabRows &&
         can_stream(p, kMaxSlabRows) && p.n >= strip_width(p);
}

bool suits_strips(const Gemm& p) {
  const int64_t most = element_size(p.b) == 1 ? kMinSlabRows - 1 : has_long_rows(p) ? kTileRows : 8;
  return !p.transpose_b && can_stream(p, most) && p.n >= strip_width(p);
}

// Many rows repay full decoding. Wide types gain less from compact panels.
bool has_few_rows(const Gemm& p) { return p.m <= (element_size(p.b) == 1 ? 96 : 48); }

// The part of `a` that a stretch needs stays in cache.
Blocking dot_blocking(const Gemm& p) {
  return {.stretch = round_up(ceil_div(p.k, ceil_div(p.k, kMaxDotDepth)), 128)};
}

// The sums stay in the L2 cache.
Blocking strip_blocking(const Gemm& p, int64_t depth) {
  return {.stretch = depth, .max_columns = 65536 / p.m};
}

// Slabs read all rows of a stretch side by side, and memory is faster with fewer streams.
Blocking slab_blocking(const Gemm& p) {
  return strip_blocking(p, kMaxSlabDepth / (p.m <= 8 ? 2 : 1));
}
Blocking strip_blocking(const Gemm& p) { return strip_blocking(p, 512); }

Blocking panel_blocking(const Gemm& p) {
  Blocking blocking = {.stretch = 512,
                       .depth = 512,
                       .width = 64,
                       .pass = 512,
                       .row_unit = kTileRows,
                       .max_rows = 516,
                       .max_columns = greater(2048, (1 << 19) / p.m),
                       .keeps_sums = true};
  if (!has_few_rows(p)) return blocking;
  // With fewer rows, reading `b` matters more: each block continues the last one's rows in memory.
  const int64_t size = element_size(p.b);
  if (p.transpose_b) {
    blocking.width = size == 1 ? kColumnUnit : kPanel;
    blocking.pass *= 160 / (p.m + 4);  // about 256 KiB of `a`
  } else {
    // Rows a page apart share cache sets, and it takes four sets to keep enough fetches in flight.
    blocking.width = size == kFloatBytes ? 128 : 256;
    blocking.stretch = blocking.depth = blocking.pass = p.m > 24 ? 256 : 128;
  }
  return blocking;
}

constexpr Kernel kKernels[] = {
    {"dots", Driver::kStreamed, Scaling::kElementsOfA, suits_dots, dot_blocking,
     decode_all_of_a<false>, stream_dots},
    {"slabs", Driver::kStreamed, Scaling::kElementsOfA, suits_slabs, slab_blocking,
     decode_all_of_a<true>, stream_slabs},
    {"strips", Driver::kStreamed, Scaling::kElementsOfA, suits_strips, strip_blocking,
     decode_all_of_a<false>, stream_strips},
    {"compact panels", Driver::kBlocked, Scaling::kElementsOfA, has_few_rows, panel_blocking,
     decode_tiles_of_a<true>, multiply_panels<true>},
    {"f32 panels", Driver::kBlocked, Scaling::kElements, [](const Gemm&) { return true; },
     panel_blocking, decode_tiles_of_a<false>, multiply_panels<false>},
};

}  // namespace

JAXCOLL_DEFINE_ISA(kKernels);

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
