// Temporary arrays that cost no allocation and no page fault after a thread's first call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "kernels/path.h"

namespace jaxcoll::kernels {

// An uninitialized array, aligned to a cache line. Each thread keeps its buffers on a stack, so a
// call made while another waits for its team gets buffers of its own.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    if (auto& stack = spare(); !stack.empty()) {
      buffer_ = std::move(stack.back());
      stack.pop_back();
    } else {
      stack.reserve(stack.capacity() + 1);  // so that the destructor cannot throw
    }
    if (buffer_.count < count) {
      buffer_.data.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      buffer_.count = count;
    }
  }
  ~Scratch() { spare().push_back(std::move(buffer_)); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* data() const { return buffer_.data.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};

  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  struct Buffer {
    std::unique_ptr<T, Free> data;
    int64_t count = 0;
  };

  static std::vector<Buffer>& spare() {
    thread_local std::vector<Buffer> stack;
    return stack;
  }

  Buffer buffer_;
};

}  // namespace jaxcoll::kernels
