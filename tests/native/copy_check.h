// Copies between random layouts, against a list of every byte's address.
#pragma once

#include <numeric>
#include <vector>

#include "kernels/copy/layout.h"
#include "kernels_check.h"

namespace jaxcoll::check {

// An array whose dimensions are some of `factors` multiplied, in a random order and with gaps.
struct Scattered {
  Scattered(size_t element, std::vector<size_t> factors, bool shuffles) {
    for (size_t i = 1; shuffles && i < factors.size(); ++i) {
      std::swap(factors[i], factors[random_bits() % (i + 1)]);
    }
    std::vector<size_t> order(factors.size());
    std::iota(order.begin(), order.end(), 0);
    const bool is_transposed = random_bits() % 4 != 0;
    for (size_t i = 1; is_transposed && i < order.size(); ++i) {
      std::swap(order[i], order[random_bits() % (i + 1)]);
    }
    grid.resize(2 * factors.size());
    size_t stride = element;
    for (const size_t axis : order) {
      grid[2 * axis] = static_cast<int64_t>(factors[axis]);
      grid[2 * axis + 1] = static_cast<int64_t>(stride);
      stride *= factors[axis] + (random_bits() % 4 == 0);
    }
    memory.resize(stride);
    for (std::byte& byte : memory) byte = static_cast<std::byte>(random_bits());
    places.resize(element);
    std::iota(places.begin(), places.end(), 0);
    for (size_t at = 0; at < grid.size(); at += 2) {
      const size_t inner = places.size();
      for (size_t i = inner; i < inner * grid[at]; ++i) {
        places.push_back(places[i % inner] + i / inner * grid[at + 1]);
      }
    }
    layout = {memory.data(),           element, static_cast<size_t>(grid[1]),
              places.size() / element, nullptr, factors.size() > 1 ? grid.data() : nullptr};
    if (random_bits() % 4 == 0) {
      layout = Layout::dense(memory.data(), places.size());
      std::iota(places.begin(), places.end(), 0);
    }
  }

  std::vector<int64_t> grid;
  std::vector<std::byte> memory;
  std::vector<size_t> places;
  Layout layout;
};

// Long runs have loops of their own.
inline void test_long_copies() {
  for (const size_t bytes : {size_t{512} << 10, (size_t{1} << 20) + 16'383}) {
    for (const Stores stores : {Stores::kCached, Stores::kStreaming}) {
      std::vector<std::byte> from(bytes), to(bytes + 2);
      for (std::byte& byte : from) byte = static_cast<std::byte>(random_bits());
      copy(Layout::dense(&to[1], bytes), 0, Layout::dense(from.data(), bytes), 0, bytes, stores);
      from.insert(from.begin(), std::byte{0});
      from.push_back(std::byte{0});
      require(to == from, "a long copy is wrong");
    }
  }
}

inline void test_copies() {
  test_long_copies();
  constexpr size_t kElements[] = {1, 2, 3, 4, 4, 8, 8, 12, 16, 32, 100, 300};
  constexpr size_t kSides[] = {2, 3, 4, 7, 16, 19, 64, 70, 260};
  for (int round = 0; round < 600; ++round) {
    const size_t element = kElements[random_bits() % std::size(kElements)];
    std::vector<size_t> factors;
    size_t bytes = element;
    for (size_t tries = 1 + random_bits() % 4; tries > 0; --tries) {
      const size_t side = kSides[random_bits() % std::size(kSides)];
      if (bytes * side > 80'000) continue;
      factors.push_back(side);
      bytes *= side;
    }
    const Scattered from(element, factors, false);
    Scattered to(element, factors, round % 5 == 0);
    std::vector<std::byte> wanted = to.memory;
    if (round % 3 == 0) {
      const size_t count = random_bits() % bytes;
      const size_t to_start = random_bits() % (bytes - count + 1);
      const size_t from_start = round % 2 ? to_start : random_bits() % (bytes - count + 1);
      for (size_t i = 0; i < count; ++i) {
        wanted[to.places[to_start + i]] = from.memory[from.places[from_start + i]];
      }
      copy(to.layout, to_start, from.layout, from_start, count);
    } else if (round % 20 == 1) {
      for (const size_t place : to.places) wanted[place] = std::byte{0};
      fill_with_zeros(to.layout);
    } else {
      for (size_t i = 0; i < bytes; ++i) wanted[to.places[i]] = from.memory[from.places[i]];
      const size_t shares = round % 2 ? 1 : 1 + random_bits() % 5;
      for (size_t share = 0; share < shares; ++share) {
        copy_share(to.layout, from.layout, share, shares, Stores{round % 7 == 0});
      }
    }
    if (to.memory != wanted) fail("a copy is wrong in round ", round);
  }
}

}  // namespace jaxcoll::check
