// Temporary memory that costs no allocation and no page fault after a thread's first call.
#pragma once

#include <cstdint>

#include "kernels/basics.h"

namespace jaxcoll::kernels {

// Uninitialized, and aligned to a cache line. Each thread keeps its buffers on a stack, so a call
// made while another waits for its team gets buffers of its own.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // The contents are lost if it has to grow.
  template <class T>
  JAXCOLL_ALWAYS_INLINE T* reserve(int64_t count) {
    if (const auto bytes = static_cast<int64_t>(count * sizeof(T)); bytes > bytes_) grow(bytes);
    return data<T>();
  }

  template <class T>
  JAXCOLL_ALWAYS_INLINE T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void grow(int64_t bytes);

  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace jaxcoll::kernels
