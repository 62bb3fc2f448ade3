// Checks reduce() and finish() against scalar loops. Results must be exact.
#pragma once

#include <type_traits>
#include <vector>

#include "kernels/reduce/reduce.h"
#include "kernels_check.h"

namespace jaxcoll::check {

inline constexpr ReduceOp kOps[] = {ReduceOp::kSum, ReduceOp::kMax, ReduceOp::kMin};

struct Buffers {
  Buffers(size_t part_count, size_t part_bytes, size_t out_bytes)
      : parts(part_count, std::vector<std::byte>(part_bytes)), out(out_bytes, std::byte{0x55}) {
    for (const auto& part : parts) pointers.push_back(part.data());
  }

  std::vector<std::vector<std::byte>> parts;
  std::vector<const std::byte*> pointers;
  std::vector<std::byte> out;
};

template <class Body>
void for_each_size(const Body& body) {
  for (const size_t parts : {1, 2, 3, 8, 9, 17}) {
    for (const size_t count : {0, 1, 3, 7, 8, 15, 16, 17, 63, 64, 65, 131}) body(parts, count);
  }
  body(2, 8301);
  body(9, 8301);
  body(256, 70);
}

template <class T>
T combine(ReduceOp op, T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ReduceOp::kSum)
      return static_cast<T>(static_cast<uint64_t>(x) + static_cast<uint64_t>(y));
  } else {
    if (op == ReduceOp::kSum || std::isnan(x) || std::isnan(y)) return x + y;
  }
  return op == ReduceOp::kMax ? std::max(x, y) : std::min(x, y);
}

// Mostly ordinary values, with an infinity or a NaN in about one result of ten.
inline double random_real(size_t parts) {
  constexpr float kSpecial[] = {NAN, INFINITY, -INFINITY};
  return random_bits() % (10 * parts) ? uniform(-4, 4) : kSpecial[random_bits() % 3];
}

// `width` is how many T make one element.
template <class T>
void test_plain(DType type, const char* name, size_t width = 1) {
  for (const ReduceOp op : kOps) {
    const bool defined = op == ReduceOp::kSum ? type != DType::kBool : width == 1;
    if (can_reduce(type, op) != defined) fail("can_reduce is wrong for ", name);
    if (!defined) continue;
    for_each_size([&](size_t parts, size_t count) {
      Buffers b(parts, count * size_of(type), count * size_of(type));
      std::vector<T> wanted(count * width);
      for (size_t p = 0; p < parts; ++p) {
        for (size_t i = 0; i < wanted.size(); ++i) {
          T x = static_cast<T>(type == DType::kBool ? random_bits() & 1 : random_bits());
          if constexpr (!std::is_integral_v<T>) x = static_cast<T>(random_real(parts));
          put(b.parts[p].data(), i, x);
          wanted[i] = p == 0 ? x : combine(op, wanted[i], x);
        }
      }
      reduce(type, op, b.pointers, count, b.out.data());
      for (size_t i = 0; i < wanted.size(); ++i) {
        const T got = get<T>(b.out.data(), i);
        if (got == wanted[i] || (std::isnan(got) && std::isnan(wanted[i]))) continue;
        fail("reduce op ", static_cast<int>(op), " of ", parts, " x ", count, " ", name,
             ": element ", i, " is ", +got, ", wanted ", +wanted[i]);
      }
    });
  }
}

inline void test_half(const Format& format) {
  for (const ReduceOp op : kOps) {
    for_each_size([&](size_t parts, size_t count) {
      Buffers b(parts, 2 * count, 2 * count);
      std::vector<float> wanted(count);
      for (size_t p = 0; p < parts; ++p) {
        for (size_t i = 0; i < count; ++i) {
          uint32_t code = random_bits() % parts ? format.random_code() : random_bits() & 0xffff;
          if (std::fabs(format.value(code)) < 0x1p-100) code = 0;  // f32 subnormals are flushed
          format.set_code(b.parts[p].data(), i, code);
          const auto x = static_cast<float>(format.value(code));
          wanted[i] = p == 0 ? x : combine(op, wanted[i], x);
        }
      }
      reduce(format.type, op, b.pointers, count, b.out.data());
      for (size_t i = 0; i < count; ++i) {
        const double got = format.at(b.out.data(), i);
        if (same(got, format.round(wanted[i]))) continue;
        fail("reduce op ", static_cast<int>(op), " of ", parts, " x ", count, " ", format.name,
             ": element ", i, " is ", got, ", wanted ", format.round(wanted[i]));
      }
    });
  }
}

inline void check_finish(const Format& format, const Finish& how, Buffers& b, size_t count) {
  finish(how, b.pointers, count, b.out.data());
  for (size_t i = 0; i < count; ++i) {
    auto x = get<float>(b.pointers[0], i);
    for (size_t p = 1; p < b.parts.size(); ++p) x += get<float>(b.pointers[p], i);
    x /= how.divisor;
    if (how.bias) x += how.bias[i];
    x *= how.scale;
    const double got = format.at(b.out.data(), i);
    const double wanted = format.round(x);
    if (same(got, wanted) && (got != 0 || std::signbit(got) == std::signbit(wanted))) continue;
    fail("finish of ", b.parts.size(), " x ", count, " to ", format.name, ": element ", i, " is ",
         got, ", wanted ", wanted, " from ", x);
  }
}

inline void test_finish(const Format& format) {
  require(can_finish(format.type), "a result type is refused");
  for_each_size([&](size_t parts, size_t count) {
    Buffers b(parts, 4 * count, format.size() * count);
    std::vector<float> bias(count);
    for (size_t i = 0; i < count; ++i) {
      bias[i] = static_cast<float>(uniform(-2, 2));
      for (auto& part : b.parts) put(part.data(), i, static_cast<float>(random_real(parts)));
    }
    check_finish(format, {.type = format.type}, b, count);
    check_finish(format, {3, bias.data(), 41.7f, format.type}, b, count);
  });

  // Every exponent and leading mantissa, at and beside the ties of each format.
  constexpr uint32_t kLowBits[] = {0,      1,      0xfff,  0x1000, 0x1001,
                                   0x3000, 0x7fff, 0x8000, 0x8001, 0xffff};
  Buffers b(1, size_t{4} << 16, format.size() << 16);
  for (const uint32_t low : kLowBits) {
    for (uint32_t high = 0; high < 1 << 16; ++high) {
      const bool subnormal = (high & 0x7f80) == 0;
      put(b.parts[0].data(), high, subnormal ? (high & 0x8000) << 16 : high << 16 | low);
    }
    check_finish(format, {.type = format.type}, b, 1 << 16);
  }
}

inline void test_reduce() {
  test_plain<uint8_t>(DType::kBool, "bool");
  test_plain<int8_t>(DType::kS8, "s8");
  test_plain<int16_t>(DType::kS16, "s16");
  test_plain<int32_t>(DType::kS32, "s32");
  test_plain<int64_t>(DType::kS64, "s64");
  test_plain<uint8_t>(DType::kU8, "u8");
  test_plain<uint16_t>(DType::kU16, "u16");
  test_plain<uint32_t>(DType::kU32, "u32");
  test_plain<uint64_t>(DType::kU64, "u64");
  test_plain<float>(DType::kF32, "f32");
  test_plain<double>(DType::kF64, "f64");
  test_plain<float>(DType::kC64, "c64", 2);
  test_plain<double>(DType::kC128, "c128", 2);
  test_half(kF16);
  test_half(kBF16);
  for (const DType type : {DType::kOpaque, DType::kF8E4M3FN, DType::kF8E5M2}) {
    require(!can_reduce(type, ReduceOp::kSum), "a type without sums is accepted");
  }
  for (const Format& format : {kF32, kBF16, kF16, kE4M3, kE5M2}) test_finish(format);
  require(!can_finish(DType::kS8), "s8 is accepted as a result");
}

}  // namespace jaxcoll::check
