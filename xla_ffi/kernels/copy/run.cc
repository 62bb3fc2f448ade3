#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/copy/box.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace jaxcoll {

#ifdef __x86_64__
namespace {

constexpr size_t kLine = 64;

// On these Xeons a core has so few streaming stores in flight that prefetching is a fifth faster.
bool streams_slowly() {
  return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
         __builtin_cpu_is("cooperlake");
}

void copy_prefetching(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t kAhead = 16 * kLine;
  size_t done = 0;
  for (; done + kAhead < bytes; done += kLine) {
    __builtin_prefetch(from + done + kAhead);
    __builtin_prefetch(to + done + kAhead);
    std::memcpy(to + done, from + done, kLine);
  }
  std::memcpy(to + done, from + done, bytes - done);
}

// Past its L2 cache, a Zen 3 copies several far-apart streams up to a quarter faster than one.
bool gains_from_interleaving(size_t bytes) {
  return bytes >= size_t{512} << 10 && __builtin_cpu_is("znver3");
}

void copy_interleaving(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t kParts = 4, kStep = 4 * kLine, kPage = 4096;
  // The parts start in different cache sets.
  const size_t part = bytes / kParts / kPage * kPage - kPage / kParts;
  for (size_t done = 0; done < part; done += kStep) {
    for (size_t at = done; at < kParts * part; at += part) std::memcpy(to + at, from + at, kStep);
  }
  std::memcpy(to + kParts * part, from + kParts * part, bytes - kParts * part);
}

}  // namespace
#endif

Stores stores_for(size_t bytes, int ranks) {
  // A virtual machine is told of all of its host's.
  static const size_t l3 = std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 0L);
  const size_t least = std::clamp(l3 / 2 / ranks, size_t{2} << 20, size_t{16} << 20);
  return bytes >= least ? Stores::kStreaming : Stores::kCached;
}

void copy_run(std::byte* to, const std::byte* from, size_t bytes, [[maybe_unused]] Stores stores) {
#ifdef __x86_64__
  if (stores == Stores::kStreaming && bytes >= 64 * kLine) {
    if (streams_slowly()) {
      copy_prefetching(to, from, bytes);
      return;
    }
    size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, from, done);
    for (; done + kLine <= bytes; done += kLine) {
      for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
      }
    }
    std::memcpy(to + done, from + done, bytes - done);
    _mm_sfence();  // no atomic orders these stores
    return;
  }
  if (gains_from_interleaving(bytes)) return copy_interleaving(to, from, bytes);
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace jaxcoll
