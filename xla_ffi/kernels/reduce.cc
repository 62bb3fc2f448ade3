#include "kernels/reduce.h"

#include <cstring>
#include <type_traits>

#include "kernels/minifloat.h"

namespace jaxcoll {
namespace {

template <class T>
T load(const std::byte* p, size_t i) {
  T x;
  std::memcpy(&x, p + i * sizeof x, sizeof x);
  return x;
}

template <class T>
void store(std::byte* p, size_t i, T x) {
  std::memcpy(p + i * sizeof x, &x, sizeof x);
}

template <class T>
T combine(ReduceOp op, T x, T y) {
  if (op != ReduceOp::kSum) return x != x || (op == ReduceOp::kMax ? x > y : x < y) ? x : y;
  if constexpr (std::is_integral_v<T>) return T(uint64_t(x) + uint64_t(y));
  return x + y;
}

template <class T>
void fold(ReduceOp op, Parts parts, size_t count, std::byte* out, auto in, auto back) {
  for (size_t i = 0; i < count; ++i) {
    auto x = in(load<T>(parts[0], i));
    for (const std::byte* part : parts.subspan(1)) x = combine(op, x, in(load<T>(part, i)));
    store<T>(out, i, back(x));
  }
}

template <class T>
void fold(ReduceOp op, Parts parts, size_t count, std::byte* out) {
  fold<T>(op, parts, count, out, [](T x) { return x; }, [](T x) { return x; });
}

uint32_t narrow_f16(float x) { return narrow<5, 10>(x, 0x7c00); }

}  // namespace

bool can_reduce(DType type, ReduceOp op) {
  if (type == DType::kOpaque || type == DType::kF8E4M3FN || type == DType::kF8E5M2) return false;
  if (type == DType::kC64 || type == DType::kC128) return op == ReduceOp::kSum;
  return type != DType::kBool || op != ReduceOp::kSum;
}

void reduce(DType type, ReduceOp op, Parts parts, size_t count, std::byte* out) {
  switch (type) {
    case DType::kS8:
      return fold<int8_t>(op, parts, count, out);
    case DType::kS16:
      return fold<int16_t>(op, parts, count, out);
    case DType::kS32:
      return fold<int32_t>(op, parts, count, out);
    case DType::kS64:
      return fold<int64_t>(op, parts, count, out);
    case DType::kU16:
      return fold<uint16_t>(op, parts, count, out);
    case DType::kU32:
      return fold<uint32_t>(op, parts, count, out);
    case DType::kU64:
      return fold<uint64_t>(op, parts, count, out);
    case DType::kF16:
      return fold<uint16_t>(op, parts, count, out, widen<5, 10, true>, narrow_f16);
    case DType::kBF16:
      return fold<uint16_t>(op, parts, count, out, widen_bf16, narrow_bf16);
    case DType::kF32:
      return fold<float>(op, parts, count, out);
    case DType::kF64:
      return fold<double>(op, parts, count, out);
    case DType::kC64:
      return fold<float>(op, parts, 2 * count, out);
    case DType::kC128:
      return fold<double>(op, parts, 2 * count, out);
    default:
      return fold<uint8_t>(op, parts, count, out);
  }
}

bool can_finish(DType type) { return type >= DType::kF8E4M3FN && type <= DType::kF32; }

void finish(const Finish& how, Parts parts, size_t count, std::byte* out) {
  for (size_t i = 0; i < count; ++i) {
    auto x = load<float>(parts[0], i);
    for (const std::byte* part : parts.subspan(1)) x += load<float>(part, i);
    x /= how.divisor;
    if (how.bias) x += how.bias[i];
    x *= how.scale;
    switch (how.type) {
      case DType::kBF16:
        store<uint16_t>(out, i, narrow_bf16(x));
        break;
      case DType::kF16:
        store<uint16_t>(out, i, narrow_f16(x));
        break;
      case DType::kF8E4M3FN:
        store<uint8_t>(out, i, narrow<4, 3>(x, 0x7e));
        break;
      case DType::kF8E5M2:
        store<uint8_t>(out, i, narrow<5, 2>(x, 0x7b));
        break;
      default:
        store(out, i, x);
    }
  }
}

}  // namespace jaxcoll
