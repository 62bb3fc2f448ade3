// The two ways to cut a planned GEMM into tasks, and a task into calls of its kernel.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

#include "kernels/gemm/plan.h"

namespace jaxcoll::kernels {

void run_streamed(const Plan& plan, Range columns, const Team& team);
void run_blocked(const Plan& plan, Range columns, const Team& team);

// Runs the plan's driver, on each slice of K if there are several.
void run_plan(const Plan& plan, const Team& team);
// It depends on the problem alone, because it decides how sums are rounded.
int64_t count_slices(const Plan& plan);

// gemm(), on any path.
void gemm_on(const Path& path, const Gemm& problem, const Team& team);

// When this thread last ended a GEMM that had a team.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): constinit leaves nothing to throw
inline constinit thread_local std::chrono::steady_clock::time_point last_gemm;

// In decoded elements. Reading an element of the weight costs half as much as decoding it.
inline double work_of(const Plan& plan) {
  const Gemm& p = plan.problem();
  const double rows = static_cast<double>(p.m) / static_cast<double>(plan.blocking().decode_cost);
  return (rows + 0.5) * static_cast<double>(p.n) * static_cast<double>(p.k);
}

// The work that repays a thread that is awake, and one that is not: about 6 and 30 us.
inline constexpr double kWarmShare = 7e4;
inline constexpr double kColdShare = 3.3e5;

// How many workers have enough to do. Tasks repeat work if they decode the same elements.
inline int64_t useful_workers(const Plan& plan, const Team& team, bool repeats_work) {
  if (team.size == 1) return 1;
  // During a quick series of calls, such as a decoding step, a team's threads stay awake.
  const bool is_warm =
      std::chrono::steady_clock::now() - last_gemm < std::chrono::microseconds(100);
  const double share = is_warm && !repeats_work ? kWarmShare : kColdShare;
  return static_cast<int64_t>(std::max(1.0, std::min<double>(work_of(plan) / share, team.size)));
}

template <class Body>
void run_tasks(const Team& team, int64_t workers, int64_t tasks, const Body& body) {
  if (workers > 1 && tasks > 1 && workers == team.size) {
    team.run(tasks, [&body](int64_t task, int /*worker*/) { body(task); });
  } else if (workers > 1 && tasks > 1) {
    // A team would take a thread for each task, up to its size.
    std::atomic<int64_t> next{0};
    team.run(std::min(workers, tasks), [&](int64_t, int /*worker*/) {
      for (int64_t task = next++; task < tasks; task = next++) body(task);
    });
  } else {
    for (int64_t task = 0; task < tasks; ++task) body(task);
  }
  if (team.size > 1) last_gemm = std::chrono::steady_clock::now();
}

}  // namespace jaxcoll::kernels
