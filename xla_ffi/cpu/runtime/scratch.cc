#include "cpu/runtime/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "cpu/runtime/memory.h"
#include "protocol/error.h"

namespace jaxcoll {
namespace {

constexpr size_t kSmall = size_t{128} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxKeptBytes = size_t{64} << 20;

struct Mapping {
  void* data;
  size_t bytes;
};

struct Kept {
  std::mutex mutex;
  std::deque<Mapping> mappings;  // oldest first
  size_t bytes = 0;
};

Kept& kept() {
  static auto* const instance = new Kept;
  return *instance;
}

void* reuse(size_t bytes) {
  auto& [mutex, mappings, total] = kept();
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(mappings, bytes, &Mapping::bytes);
  if (found == mappings.end()) return nullptr;
  void* data = found->data;
  mappings.erase(found);
  total -= bytes;
  return data;
}

void* map(size_t bytes) {
  require_memory(bytes);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

}  // namespace

Scratch::Scratch(size_t bytes) {
  if (bytes < kSmall) {
    data_ = std::aligned_alloc(64, bytes / 64 * 64 + 64);
  } else {
    mapped_ = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    data_ = reuse(mapped_);
    if (data_ == nullptr) data_ = map(mapped_);
  }
  if (data_ == nullptr) throw Error("out of memory: no room for ", bytes, " bytes of scratch");
}

Scratch::~Scratch() {
  if (mapped_ == 0) {
    std::free(data_);
    return;
  }
  auto& [mutex, mappings, total] = kept();
  const std::scoped_lock lock(mutex);
  mappings.push_back({data_, mapped_});
  for (total += mapped_; total > kMaxKeptBytes; mappings.pop_front()) {
    munmap(mappings.front().data, mappings.front().bytes);
    total -= mappings.front().bytes;
  }
}

}  // namespace jaxcoll
