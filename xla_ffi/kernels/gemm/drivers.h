// The two ways to cut a planned GEMM into tasks, and a task into calls of its kernel.
#pragma once

#include <algorithm>

#include "kernels/gemm/plan.h"

namespace jaxcoll::kernels {

void run_streamed(const Plan& plan, const Team& team);
void run_blocked(const Plan& plan, const Team& team);

// gemm(), on any path.
void gemm_on(const Path& path, const Gemm& problem, const Team& team);

// How many workers have enough to do to be worth waking.
inline int64_t useful_workers(const Plan& plan, const Team& team) {
  constexpr double kWorkerShare = 3.3e5;  // decoded elements; about 40 us
  // Reading an element of the weight costs half as much as decoding it.
  const double rows =
      static_cast<double>(plan.problem().m) / static_cast<double>(plan.blocking().decode_cost);
  const double work =
      (rows + 0.5) * static_cast<double>(plan.problem().n) * static_cast<double>(plan.problem().k);
  return static_cast<int64_t>(std::max(1.0, std::min<double>(work / kWorkerShare, team.size)));
}

template <class Body>
void run_tasks(const Team& team, int64_t workers, int64_t tasks, const Body& body) {
  if (workers > 1 && tasks > 1) {
    team.run(tasks, [&body](int64_t task, int /*worker*/) { body(task); });
  } else {
    for (int64_t task = 0; task < tasks; ++task) body(task);
  }
}

}  // namespace jaxcoll::kernels
