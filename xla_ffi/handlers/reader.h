// What the functions that decode a call share.
#pragma once

#include <span>

#include "handlers/frame.h"
#include "protocol/error.h"
#include "protocol/requests.h"

namespace jaxcoll {

// Hands out a call's operands, results and parameters in order.
class Reader {
 public:
  Reader(const Frame& frame, std::span<const int64_t> params, int group_size)
      : ranks(group_size), frame_(frame), params_(params) {}

  const Frame& frame() const { return frame_; }  // for named attributes
  Array argument() { return frame_.argument(arguments_++); }
  Array result() { return frame_.result(results_++); }
  int64_t param() { return params(1)[0]; }
  bool flag() { return param() != 0; }

  std::span<const int64_t> params(size_t count) {
    if (count > params_.size()) throw Error("the custom call has too few parameters");
    const auto taken = params_.first(count);
    params_ = params_.subspan(count);
    return taken;
  }

  const size_t ranks;

 private:
  const Frame& frame_;
  std::span<const int64_t> params_;
  size_t arguments_ = 0;
  size_t results_ = 0;
};

// Tracing has checked all this, with better messages. This guards against calls made another way.
inline void expect(bool condition, const char* what) {
  if (!condition) throw Error("the custom call is malformed: ", what);
}

template <typename T>
T* typed(const Array& array, DType type, size_t count) {
  expect(array.type == type && array.elements() == count, "an operand has the wrong type or size");
  return array.as<T>();
}

inline int32_t* ints(const Array& array, size_t count = 1) {
  return typed<int32_t>(array, DType::kS32, count);
}

// A negative dimension leaves the array whole.
inline Pieces cut(const Array& array, int64_t dimension, size_t ranks) {
  if (dimension < 0) return Pieces::whole(array.data, array.bytes());
  expect(dimension < std::ssize(array.dims) && array.dims[dimension] % ranks == 0,
         "a dimension does not divide by the group size");
  const size_t inner = array.elements(dimension, array.dims.size()) * array.element_bytes;
  return {array.data, array.elements(0, dimension), inner / ranks, ranks};
}

}  // namespace jaxcoll
