#include "kernels/gemm/scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <utility>
#include <vector>

namespace jaxcoll::kernels {
namespace {

struct SpareBuffers {
  ~SpareBuffers() {
    for (const auto& [data, bytes] : stack) std::free(data);
  }

  std::vector<std::pair<void*, int64_t>> stack;
};

thread_local SpareBuffers spare_buffers;

}  // namespace

Scratch::Scratch() {
  auto& stack = spare_buffers.stack;
  if (stack.empty()) {
    stack.reserve(stack.capacity() + 1);  // so that the destructor cannot throw
    return;
  }
  data_ = stack.back().first;
  bytes_ = stack.back().second;
  stack.pop_back();
}

Scratch::~Scratch() { spare_buffers.stack.emplace_back(data_, bytes_); }

void Scratch::grow(int64_t bytes) {
  // On small pages, a block of half the L2 cache would crowd some of its sets.
  constexpr int64_t kHugePage = 2 << 20;
  const bool is_large = bytes >= kHugePage / 2;
  if (is_large) bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  void* larger = nullptr;
  if (posix_memalign(&larger, is_large ? kHugePage : kCacheLine, bytes) != 0)
    throw std::bad_alloc();
  if (is_large) madvise(larger, bytes, MADV_HUGEPAGE);
  std::free(data_);
  data_ = larger;
  bytes_ = bytes;
}

}  // namespace jaxcoll::kernels
