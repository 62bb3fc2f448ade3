#include "kernels/copy/layout.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace jaxcoll {
namespace {

#ifdef __x86_64__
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
#endif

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
#endif
  std::memcpy(to, from, bytes);
}

class Cursor {
 public:
  Cursor(const Layout& layout, size_t position) : layout_(layout) {
    if (layout.extents != nullptr) {
      const Extent* found = std::upper_bound(layout.extents, layout.extents + layout.count,
                                             position, [](size_t p, auto& e) { return p < e.end; });
      enter(found - layout.extents);
      skip(left_ - (found->end - position));
    } else {
      enter(position / layout.run);
      skip(position % layout.run);
    }
  }

  std::byte* data() const { return data_; }

  // The contiguous bytes from here on. Only to be called while the stream has more.
  size_t available() {
    if (left_ == 0) enter(index_ + 1);
    return left_;
  }

  void skip(size_t bytes) {
    data_ += bytes;
    left_ -= bytes;
  }

 private:
  void enter(size_t index) {
    index_ = index;
    if (const Extent* extents = layout_.extents) {
      data_ = extents[index].data;
      left_ = extents[index].end - (index > 0 ? extents[index - 1].end : 0);
    } else {
      data_ = layout_.base + index * layout_.stride;
      left_ = layout_.run;
    }
  }

  const Layout& layout_;
  size_t index_ = 0;
  std::byte* data_ = nullptr;
  size_t left_ = 0;
};

void copy_general(const Layout& to, size_t to_position, const Layout& from, size_t from_position,
                  size_t bytes, Stores stores) {
  if (bytes == 0) return;
  Cursor out(to, to_position);
  Cursor in(from, from_position);
  while (bytes > 0) {
    const size_t step = std::min({bytes, out.available(), in.available()});
    copy_run(out.data(), in.data(), step, stores);
    out.skip(step);
    in.skip(step);
    bytes -= step;
  }
}

template <size_t kRun>
void copy_runs(std::byte* to, size_t to_stride, const std::byte* from, size_t from_stride,
               size_t count) {
  for (size_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, kRun);
}

using CopyRuns = void (*)(std::byte*, size_t, const std::byte*, size_t, size_t);

CopyRuns short_run_copier(size_t run) {
  switch (run) {
    case 1:
      return copy_runs<1>;
    case 2:
      return copy_runs<2>;
    case 4:
      return copy_runs<4>;
    case 8:
      return copy_runs<8>;
    case 16:
      return copy_runs<16>;
    case 32:
      return copy_runs<32>;
    default:
      return nullptr;
  }
}

// How far apart pieces of `run` bytes lie from `position` on, or 0 if not evenly.
size_t stride_for(const Layout& layout, size_t position, size_t run) {
  if (layout.is_dense()) return run;
  return layout.extents == nullptr && layout.run == run && position % run == 0 ? layout.stride : 0;
}

}  // namespace

void copy(const Layout& to, size_t to_position, const Layout& from, size_t from_position,
          size_t bytes, Stores stores) {
  if (bytes == 0) return;
  if (to.is_dense() && from.is_dense()) {
    copy_run(to.base + to_position, from.base + from_position, bytes, stores);
    return;
  }
  // Along an innermost axis a run is one element, and a call to memcpy for each would dominate.
  const size_t run = to.is_dense() ? from.run : to.run;
  size_t done = 0;
  if (const CopyRuns copier = short_run_copier(run)) {
    const size_t to_stride = stride_for(to, to_position, run);
    const size_t from_stride = stride_for(from, from_position, run);
    if (to_stride != 0 && from_stride != 0) {
      copier(to.at(to_position), to_stride, from.at(from_position), from_stride, bytes / run);
      done = bytes / run * run;
    }
  }
  copy_general(to, to_position + done, from, from_position + done, bytes - done, stores);
}

}  // namespace jaxcoll
