// Cuts K into slices, whose products are added in order. A small result has too few parts to share
// out, and narrow parts of a (k, n) weight are slow to read.
#include <bit>
#include <numeric>

#include "kernels/gemm/drivers.h"
#include "kernels/reduce/loops.h"

namespace jaxcoll::kernels {
namespace {

constexpr int64_t kMaxSlices = 16;

// Slices start with a block of each scale, so they suit the kernel that the whole problem suits.
int64_t slice_unit(const Gemm& p) {
  int64_t unit = 32;
  for (const ScaleIndex& inner : {p.a.scale.inner, p.b.scale.inner}) {
    if (inner.listed) return p.k;
    if (inner.stride != 0) unit = std::min(p.k, std::lcm(unit, std::min(inner.block, p.k)));
  }
  return unit;
}

int64_t least_depth(const Plan& plan) {
  const Gemm& p = plan.problem();
  // Each slice's product passes through memory, and slices interrupt the rows of an (n, k) weight.
  const bool is_streamed = plan.kernel().driver == Driver::kStreamed;
  return std::max<int64_t>(32 * p.m, !p.transpose_b ? 256 : is_streamed ? 8192 : 1024);
}

void drive(const Plan& plan, Range columns, const Team& team) {
  (plan.kernel().driver == Driver::kStreamed ? run_streamed : run_blocked)(plan, columns, team);
}

void add_up(const Plan& plan, const float* products, int64_t slices, int64_t stride,
            const Team& team, int64_t workers) {
  constexpr int64_t kShare = 1 << 14;  // elements that are worth a thread
  const Gemm& p = plan.problem();
  const int64_t tasks = std::clamp<int64_t>(slices * p.m * p.n / kShare, 1, workers);
  run_tasks(team, workers, tasks, [&](int64_t task) {
    const Range own = piece({0, p.m * p.n}, kColumnUnit, tasks, task);
    const std::byte* parts[kMaxSlices];
    for (int64_t slice = 0; slice < slices; ++slice) {
      parts[slice] = reinterpret_cast<const std::byte*>(products + slice * stride + own.begin);
    }
    plan.path().reduce->reduce({parts, static_cast<size_t>(slices), static_cast<size_t>(own.size()),
                                reinterpret_cast<std::byte*>(p.c + own.begin)},
                               DType::kF32, ReduceOp::kSum);
  });
}

}  // namespace

int64_t count_slices(const Plan& plan) {
  constexpr int64_t kEnoughParts = 32;
  constexpr int64_t kPartRows = 64;
  constexpr int64_t kPartColumns = 128;  // of an (n, k) weight
  constexpr int64_t kPartBytes = 512;    // of each row of a (k, n) weight
  const Gemm& p = plan.problem();
  // These kernels read each stored row to its end.
  if (p.transpose_b && plan.kernel().reads_packed) return 1;
  if (p.k < 2 * least_depth(plan)) return 1;
  const int64_t across =
      p.transpose_b ? ceil_div(p.n, kPartColumns) : ceil_div(b_stride(p), kPartBytes);
  const int64_t most = std::min({kMaxSlices, kEnoughParts / (across * ceil_div(p.m, kPartRows)),
                                 p.k / std::max(least_depth(plan), 2 * slice_unit(p)),
                                 static_cast<int64_t>(work_of(plan) / kWarmShare)});
  return std::bit_floor(static_cast<uint32_t>(std::max<int64_t>(most, 1)));
}

void run_plan(const Plan& plan, const Team& team) {
  const Gemm& p = plan.problem();
  const int64_t slices = count_slices(plan);
  if (slices == 1) return drive(plan, {0, p.n}, team);

  // The columns are cut too, if that gives each worker as many tasks.
  const int64_t workers = useful_workers(plan, team, /*repeats_work=*/false);
  const int64_t cuts = std::min(workers / std::gcd(workers, slices), ceil_div(p.n, kColumnUnit));
  const int64_t unit = slice_unit(p);
  const int64_t stride = padded_stride(p.m * p.n);
  Scratch memory;
  auto* const products = memory.reserve<float>(slices * stride);
  run_tasks(team, workers, slices * cuts, [&](int64_t task) {
    const int64_t slice = task / cuts;
    const Plan part(plan, piece({0, p.k}, unit, slices, slice), products + slice * stride);
    drive(part, piece({0, p.n}, kColumnUnit, cuts, task % cuts), {});
  });
  add_up(plan, products, slices, stride, team, workers);
}

}  // namespace jaxcoll::kernels
