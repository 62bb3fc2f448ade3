// An array cut along one dimension into a piece for each rank.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/copy/layout.h"

namespace jaxcoll {

struct Pieces {
  std::byte* base = nullptr;
  size_t outer = 1;  // the product of the dimensions before the cut one
  size_t run = 0;    // contiguous bytes of one piece
  size_t parts = 1;  // 1: every rank's piece is the whole array

  static Pieces whole(const void* data, size_t bytes) {
    return {static_cast<std::byte*>(const_cast<void*>(data)), 1, bytes, 1};
  }

  constexpr size_t piece_bytes() const { return outer * run; }
  constexpr size_t bytes() const { return piece_bytes() * parts; }
  constexpr size_t start(int rank) const { return parts == 1 ? 0 : rank * run; }

  Layout piece(int rank) const {
    if (parts == 1) return Layout::dense(base, piece_bytes());
    return {base + start(rank), run, run * parts, outer};
  }

  // How many of a piece's bytes lie within the array's first `limit`.
  constexpr size_t bytes_before(int rank, size_t limit) const {
    if (run == 0) return 0;
    const size_t rest = limit % (run * parts);
    return limit / (run * parts) * run + std::min(run, rest - std::min(rest, start(rank)));
  }
};

}  // namespace jaxcoll
