// The driver for a few rows, where reading the weight is most of the cost.
#include "kernels/gemm/drivers.h"

namespace jaxcoll::kernels {

void run_streamed(const Plan& plan, Range columns, const Team& team) {
  const Gemm& p = plan.problem();
  Scratch a, unused;
  const auto work_on = [&](Range own, Scratch& sums) {
    return plan.work({0, p.m}, own, {0, p.k}, a, sums);
  };
  plan.kernel().decode_a(work_on(columns, unused));

  // No spare tasks, since parts of the weight's rows are slower to read than whole ones.
  const int64_t workers = useful_workers(plan, team, /*repeats_work=*/false);
  const int64_t fewest = ceil_div(columns.size(), plan.blocking().max_columns);
  const int64_t tasks = std::min(round_up(fewest, workers), ceil_div(columns.size(), kColumnUnit));
  run_tasks(team, workers, tasks, [&](int64_t task) {
    Scratch sums;
    const Work work = work_on(piece(columns, kColumnUnit, tasks, task), sums);
    plan.kernel().multiply(work, {stored_weights(p), work.stretches, work.columns, {}});
  });
}

}  // namespace jaxcoll::kernels
