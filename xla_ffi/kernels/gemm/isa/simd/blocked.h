// The kernels that decode a block of `b` into panels, which are either compact or scaled f32.
#pragma once

#include "kernels/gemm/isa/simd/tiles.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

// Decoded `a` is by block of the pass, and by tile.
inline float* decoded_block(const Work& w, int64_t k) {
  return w.a.data<float>() + (k - w.stretches.depth().begin) * w.rows.size();
}

template <bool kIsCompact>
void decode_tiles_of_a(const Work& w) {
  const float gain =
      with_type(w.p.b.type, []<DType kType>() { return kIsCompact ? kHalfGain<kType> : 1; });
  const Range pass = w.stretches.depth();
  const int64_t length = w.blocking.depth;
  w.a.reserve<float>(round_up(pass.size(), length) * w.rows.size());
  for (int64_t k = pass.begin; k < pass.end; k += length) {
    const Range depth = pass.part(k, length);
    for_each_tile_of(w, kTileRows, [&](Range tile) {
      decode_rows(w, w.rows.part(w.rows.begin + tile.begin, tile.size()), depth, gain,
                  decoded_block(w, k) + tile.begin * length, kTileStep);
    });
  }
}

// Makes one dense, whole panel of undecoded elements.
template <int64_t kBytes>
void stage(const Weights& b, const std::byte* in, int64_t columns, int64_t depth, std::byte* out) {
  const int64_t stride = b.stride;
  if (!b.is_transposed) {
    // The sums of spare columns are dropped, so a row may be read on into the next.
    constexpr int64_t kRowBytes = kPanel * kBytes;
    const int64_t whole = greater(0, depth - ceil_div(kRowBytes - columns * kBytes, stride));
    for (int64_t k = 0; k < whole; ++k) {
      __builtin_memcpy(out + k * kRowBytes, in + k * stride, kRowBytes);
    }
    __builtin_memset(out + whole * kRowBytes, 0, (depth - whole) * kRowBytes);
    for (int64_t k = whole; k < depth; ++k) {
      __builtin_memcpy(out + k * kRowBytes, in + k * stride, columns * kBytes);
    }
  } else if (stride % 2048 == 0) {
    // These rows share one or two cache sets, and the transpose visits each line four times.
    const int64_t row_bytes = depth * kBytes + kCacheLine;
    Scratch memory;
    auto* const copy = memory.reserve<std::byte>(row_bytes * kPanel);
    for (int64_t j = 0; j < columns; ++j) {
      __builtin_memcpy(copy + j * row_bytes, in + j * stride, depth * kBytes);
    }
    transpose<kBytes>(copy, row_bytes, columns, depth, out);
  } else {
    transpose<kBytes>(in, stride, columns, depth, out);
  }
}

template <DType kType, bool kIsCompact>
void decode_panels(const Block& block, const Factors& factors, std::byte* out,
                   int64_t panel_stride) {
  const Range depth = block.stretches.depth();
  Scratch memory;
  auto* const staged = memory.reserve<std::byte>(depth.size() * kPanel * kSize<kType>);
  for (int64_t done = 0; done < block.columns.size();) {
    const int64_t left = block.columns.size() - done;
    Panels panels = {block.b.at(depth.begin, block.columns.begin + done),
                     block.b.stride,
                     depth.size(),
                     left / kPanel,
                     out + done / kPanel * panel_stride,
                     panel_stride};
    if (block.b.is_transposed || left < kPanel) {
      constexpr bool kNeedsDecoding = !kIsCompact || kCompact<kType> == DType::kF16;
      stage<kSize<kType>>(block.b, panels.in, lesser(kPanel, left), depth.size(),
                          kNeedsDecoding ? staged : panels.out);
      if constexpr (!kNeedsDecoding) {
        done += kPanel;
        continue;
      }
      panels.in = staged;
      panels.row_stride = kPanel * kSize<kType>;
      panels.count = 1;
    }
    if constexpr (kIsCompact) {
      panels_to_compact<kType>(panels);
    } else {
      for (int64_t s = 0; s < block.stretches.count; ++s) {
        const Range own = block.stretches.first[s].depth;
        Panels part = panels;
        part.in += (own.begin - depth.begin) * panels.row_stride;
        part.out += (own.begin - depth.begin) * kPanel * kFloatBytes;
        part.depth = own.size();
        panels_to_f32<kType>(part, factors.of(block.stretches.first[s]) + done);
      }
    }
    done += panels.count * kPanel;
  }
}

using TileLoop = void (*)(Tiles&);

template <DType kType>
inline constexpr TileLoop kTileLoops[kTileRows] = {
    multiply_tiles<kType, 1>, multiply_tiles<kType, 2>, multiply_tiles<kType, 3>,
    multiply_tiles<kType, 4>, multiply_tiles<kType, 5>, multiply_tiles<kType, 6>};

template <bool kIsCompact>
void multiply_panels(const Work& w, const Block& block) {
  const Gemm& p = w.p;
  const Range depth = block.stretches.depth();
  const Range columns = block.columns;
  ColumnFactors factors(w.unpack, p.b.scale, kPanel);
  const Stretch whole_block = {depth, 0, 0, 0};
  Scratch memory;

  Tiles tiles = {};
  tiles.panel_count = ceil_div(columns.size(), kPanel);
  tiles.stretches = kIsCompact ? block.stretches : Stretches{&whole_block, 1};
  tiles.factors = factors.of(columns, block.stretches);
  const TileLoop* const by_rows = with_type(p.b.type, [&]<DType kType>() {
    constexpr DType kHeld = kIsCompact ? kCompact<kType> : DType::kF32;
    // The spare line keeps the panels, which are filled side by side, in different cache sets.
    tiles.panel_stride = round_up(depth.size(), 2) * kPanel * kSize<kHeld> + kCacheLine;
    auto* const panels = memory.reserve<std::byte>(tiles.panel_count * tiles.panel_stride);
    decode_panels<kType, kIsCompact>(block, tiles.factors, panels, tiles.panel_stride);
    tiles.panels = panels;
    return kTileLoops<kHeld>;
  });

  // The rows of `c` often share cache sets, so sums are kept in the order that tiles visit them.
  const int64_t padded_columns = round_up(w.columns.size(), kPanel);
  auto* const sums = w.sums.reserve<float>(w.rows.size() * padded_columns);
  const bool is_last = depth.end == p.k;
  tiles.ahead = block.next;
  tiles.is_first = depth.begin == 0;
  tiles.c_stride = p.n;
  tiles.final_panels = is_last ? columns.size() / kPanel : 0;
  const int64_t whole = tiles.final_panels * kPanel;
  const float* const a = decoded_block(w, depth.begin);
  for_each_tile_of(w, kTileRows, [&](Range tile) {
    tiles.a = a + tile.begin * w.blocking.depth;
    tiles.sums =
        sums + tile.begin * padded_columns + (columns.begin - w.columns.begin) * tile.size();
    tiles.c = p.c + (w.rows.begin + tile.begin) * p.n + columns.begin;
    by_rows[tile.size() - 1](tiles);
    // A ragged last panel has stayed in the sums.
    for (int64_t i = 0; is_last && whole < columns.size() && i < tile.size(); ++i) {
      __builtin_memcpy(tiles.c + i * p.n + whole, tiles.sums + whole * tile.size() + i * kPanel,
                       (columns.size() - whole) * kFloatBytes);
    }
  });
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
