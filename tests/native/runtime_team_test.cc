// Teams as on a large host: far more threads than this machine has cores.
// Tasks here may wait for each other, since the test knows which helpers are free.
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <latch>
#include <thread>

#include "cpu/os/workers.h"
#include "runtime_harness.h"

namespace jaxcoll::test {
namespace {

int count_helpers() {
  int count = 0;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(thread.path() / "comm") >> name;
    count += name == "jaxcoll-helper" ? 1 : 0;
  }
  return count;
}

// The counts are not atomic, so ThreadSanitizer sees a worker's number that is given out twice.
void run_checked(const Team& team, int64_t tasks) {
  std::vector<int> by_task(tasks), by_worker(team.size);
  team.run(tasks, [&](int64_t task, int worker) {
    ++by_task.at(task);
    ++by_worker.at(worker);
    if (task % 7 == 3) std::this_thread::yield();
  });
  expect(std::ranges::count(by_task, 1) == tasks, "each task runs once");
}

void small_work_wakes_one_helper() {
  for (int loop = 0; loop < 1000; ++loop) run_checked(make_team(64), 2);
  std::latch both(2);
  make_team(64).run(2, [&](int64_t, int) { both.arrive_and_wait(); });
  expect(count_helpers() == 1, "two tasks need one helper");
}

void a_helper_that_is_moved_aside_gets_its_cores_back() {
  cpu_set_t allowed, seen;
  expect(sched_getaffinity(0, sizeof(allowed), &allowed) == 0, "the leader's cores");
  for (int loop = 0; loop < 50; ++loop) {
    std::latch both(2);
    pid_t helper = 0;
    int core = 0;
    make_team(2).run(2, [&](int64_t, int worker) {
      both.arrive_and_wait();
      if (worker == 0) return;
      helper = static_cast<pid_t>(syscall(SYS_gettid));
      core = sched_getcpu();
    });
    expect(sched_getaffinity(helper, sizeof(seen), &seen) == 0 && CPU_EQUAL(&seen, &allowed),
           "a helper keeps all cores");
    CPU_ZERO(&seen);
    CPU_SET(core, &seen);
    sched_setaffinity(0, sizeof(seen), &seen);
    sched_setaffinity(0, sizeof(allowed), &allowed);
  }
}

void a_whole_team_turns_up() {
  std::latch all(64);
  make_team(64).run(64, [&](int64_t, int) { all.arrive_and_wait(); });
  expect(count_helpers() == 63, "a team of 64");
}

void ranks_share_the_helpers() {
  const auto rank = [](int seed) {
    for (int loop = 0; loop < 100; ++loop) {
      run_checked(make_team(loop % 10 == 0 ? 64 : 8), (seed + loop * 7) % 90);
      make_team(8).run(3, [](int64_t, int) { run_checked(make_team(8), 5); });
    }
  };
  std::vector<std::jthread> ranks(8);
  for (int seed = 0; seed < 8; ++seed) ranks[seed] = std::jthread(rank, seed);
}

void a_team_starts_without_helpers_and_takes_them_when_they_are_free() {
  std::latch taken(64), released(1), both(2);
  std::jthread hog([&] {
    make_team(64).run(64, [&](int64_t, int) {
      taken.count_down();
      released.wait();
    });
  });
  taken.wait();
  run_checked(make_team(64), 200);
  make_team(2).run(3, [&](int64_t task, int) {
    if (task > 0) return both.arrive_and_wait();
    released.count_down();
    hog.join();
  });
}

void an_exception_reaches_the_caller() {
  std::string caught;
  try {
    make_team(8).run(100, [](int64_t task, int) {
      if (task % 10 == 9) throw Error("a task");
    });
  } catch (const Error& error) {
    caught = error.what();
  }
  expect(caught == "a task", "an exception in a task");
}

// One helper that kept polling would use all of the time, or on a loaded machine its share.
void idle_helpers_sleep() {
  const auto cpu_ms_in_a_pause = [] {
    const std::clock_t start = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    return (std::clock() - start) * 1000 / CLOCKS_PER_SEC;
  };
  cpu_ms_in_a_pause();
  expect(cpu_ms_in_a_pause() < 20, "idle helpers use no CPU");
}

}  // namespace

void test_teams() {
  small_work_wakes_one_helper();
  a_helper_that_is_moved_aside_gets_its_cores_back();
  a_whole_team_turns_up();
  a_team_starts_without_helpers_and_takes_them_when_they_are_free();
  ranks_share_the_helpers();
  an_exception_reaches_the_caller();
  idle_helpers_sleep();
}

}  // namespace jaxcoll::test
