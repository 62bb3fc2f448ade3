// What the GEMM strategies share: reading scales, decoding `a`, and splitting work.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/scratch.h"
#include "kernels/path.h"

namespace jaxcoll::kernels {

inline constexpr int64_t kFloatBytes = sizeof(float);
inline constexpr int64_t kColumnUnit = 64;  // tasks start at multiples of this, as do all strips

constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
constexpr int64_t round_up(int64_t x, int64_t y) { return ceil_div(x, y) * y; }

// A row length in floats that is an odd number of cache lines, so rows fall into different sets.
constexpr int64_t padded_stride(int64_t length) { return (ceil_div(length, 16) | 1) * 16; }

// Whether rows this many bytes apart all fall into one or two sets of the L1 cache.
constexpr bool shares_cache_sets(int64_t stride) { return stride % 2048 == 0; }

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal pieces of [0, length), which are cut at multiples of `unit`.
inline Range piece(int64_t length, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = ceil_div(length, unit);
  const auto cut = [&](int64_t i) {
    return std::min(length, (units / parts * i + std::min(i, units % parts)) * unit);
  };
  return {cut(index), cut(index + 1)};
}

inline int64_t element_size(const Operand& x) { return static_cast<int64_t>(size_of(x.type)); }
inline const std::byte* bytes(const Operand& x) { return static_cast<const std::byte*>(x.data); }

// The distance in bytes between the rows of `b` as it is stored.
inline int64_t weight_stride(const Gemm& p) {
  return (p.transpose_b ? p.k : p.n) * element_size(p.b);
}

// The distance in bytes from the start of `b` to its element (k, j).
inline int64_t weight_offset(const Gemm& p, int64_t k, int64_t j) {
  return (p.transpose_b ? j * p.k + k : k * p.n + j) * element_size(p.b);
}

// Whether `b` may be multiplied first and scaled afterwards. An 8-bit type's range is narrow enough
// for that, provided that Path::amplify accepts `a`.
inline bool can_scale_sums(const Operand& b) { return !b.scale.values || element_size(b) == 1; }

// The scales of one row of `a` or column of `b`, to be indexed by Run::inner.
inline const float* scales_of(const Scale& scale, int64_t i) {
  static constexpr float kOne = 1;
  if (!scale.values) return &kOne;
  return scale.outer ? scale.values + scale.outer[i] : scale.values;
}

// Cuts a stretch of K where an operand's scales change. `out` has room for one run for each
// element.
std::span<const Run> cut_runs(const Scale& scale, Range depth, Run* out);

// Lays the scales of columns of `b` side by side.
class ColumnFactors {
 public:
  ColumnFactors(const Scale& scale, Range all_columns);

  // Points into the caller's scales if they already lie that way, and else fills `spare`.
  // `readable` factors may be read; those past the columns mean nothing.
  const float* at(Range columns, int64_t readable, int64_t inner, float* spare) const;

 private:
  const Scale& scale_;
  bool are_adjacent_ = false;  // the scales of neighbouring columns
  bool are_sorted_ = false;
};

// Decodes and scales a block of `a`.
void decode_a(const Path& path, const Gemm& problem, Range rows, Range depth, float* out,
              int64_t stride);

// How many workers have enough to do to be worth waking.
int64_t useful_workers(const Gemm& problem, const Team& team);

template <class Body>
void run_tasks(const Team& team, int64_t workers, int64_t tasks, const Body& body) {
  if (workers > 1 && tasks > 1) {
    team.run(tasks, [&body](int64_t task, int /*worker*/) { body(task); });
  } else {
    for (int64_t task = 0; task < tasks; ++task) body(task);
  }
}

// Decodes blocks of both operands into cache-sized scratch. Takes any problem that is not empty.
void gemm_packed(const Path& path, const Gemm& problem, const Team& team);

// Decodes `b` as it reads it. False, with `c` untouched, if the problem does not suit that.
bool gemm_streamed(const Path& path, const Gemm& problem, const Team& team);

// Multiplies with AVX-512, whose words must hold both types. False, with `c` untouched, if the
// problem does not suit.
bool gemm_words(const WordLoops& loops, const Gemm& problem, const Team& team);

// The same, as dot products of a few rows with an (n, k) weight.
bool gemm_word_dots(const WordLoops& loops, const Gemm& problem, const Team& team);

}  // namespace jaxcoll::kernels
