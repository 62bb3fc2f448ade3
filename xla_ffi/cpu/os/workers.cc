#include "cpu/os/workers.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "cpu/os/cores.h"
#include "cpu/os/float_mode.h"
#include "cpu/os/futex.h"
#include "cpu/os/singleton.h"
#include "protocol/error.h"

namespace jaxcoll {
namespace {

class Workers {
 public:
  void require_one() {
    const std::scoped_lock lock(mutex_);
    if (!any_) grow();
  }

  void submit(std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    if (!any_) grow();
    jobs_.push_back(std::move(job));
    wanted_.notify_one();
    if (idle_ < jobs_.size() && starting_ == 0) grow();
  }

 private:
  // One at a time, so that a burst of short jobs does not start a thread for each.
  void grow() {
    try {
      std::thread([this] { work(); }).detach();
      ++starting_;
    } catch (const std::system_error& error) {
      // With any worker at all, the job waits its turn.
      if (!any_) throw Error("cannot start a worker thread: ", error.what());
    }
    any_ = true;
  }

  void work() {
    pthread_setname_np(pthread_self(), "jaxcoll-worker");
    std::unique_lock lock(mutex_);
    --starting_;
    while (true) {
      ++idle_;
      wanted_.wait(lock, [&] { return !jobs_.empty(); });
      --idle_;
      std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      if (idle_ < jobs_.size() && starting_ == 0) grow();
      lock.unlock();
      job();
      job = nullptr;
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::deque<std::function<void()>> jobs_;
  size_t idle_ = 0;
  int starting_ = 0;
  bool any_ = false;
};

using Body = std::function<void(int64_t, int)>;

class Loop;

// A thread that helps with one team's loop at a time.
class alignas(64) Helper {
 public:
  // False if it has another loop.
  bool assign(Loop& loop, bool may_linger);
  // False if it has begun that loop, or never had it.
  bool revoke(void* loop) { return loop_ == loop && loop_.compare_exchange_strong(loop, nullptr); }

 private:
  void run(bool may_linger);
  Loop& await_loop(bool may_linger);
  void wake();
  void wake_elsewhere(int core);

  std::atomic<void*> loop_{nullptr};  // assigned and not yet begun; `this` while it helps
  std::atomic<uint32_t> is_asleep_{0};
  std::atomic<bool> has_thread_{false};
  std::atomic<int> core_{-1};  // on which it waits
  pid_t thread_ = 0;           // is set before `core_`
};

struct Helpers {
  const int cores = cores_for_each_of(1);
  // Taken from the front, so that small teams keep finding the same ones awake.
  std::array<Helper, 1024> all;
};

// One `Team::run`. It lies on the caller's stack.
class Loop {
 public:
  Loop(int64_t tasks, int size, const Body& body)
      : tasks_(tasks), size_(static_cast<int>(std::min<int64_t>(size, tasks))), body_(body) {}

  void lead() {
    work(0);
    const bool is_crowded = size_ > helpers_.cores;
    for (const Time start = now(); revoke_all(), !spin([&] { return helping_ < kOne; });) {
      if (!is_crowded && now() - start < kLeaderSpin) continue;
      // The limit is for a helper that was assigned just now, and whose thread cannot start.
      if (const uint32_t seen = helping_ |= kAwaited; seen >= kOne)
        futex_wait(helping_, seen, 10 * kMillisecond);
    }
    if (error_) std::rethrow_exception(error_);
  }

  void help() {
    mode_.adopt();
    work(++joined_);
  }

  // A helper's last use of the loop.
  void leave() {
    const auto* const word = &helping_;
    if (helping_.fetch_sub(kOne) == kOne + kAwaited) futex_wake(word);
  }

 private:
  static constexpr Time kLeaderSpin = 50 * kMicrosecond;
  // Each thread recruits this many more, so that no one pays for all of a large team's wake-ups.
  static constexpr int kFanOut = 4;
  static constexpr uint32_t kAwaited = 1, kOne = 2;

  void work(int worker) {
    for (int64_t task = next_++; task < tasks_; task = next_++) {
      // Before each task, since another team may have let its helpers go.
      for (int i = 0; i < kFanOut && next_ < tasks_ && recruit(); ++i) continue;
      try {
        body_(task, worker);
      } catch (...) {
        if (!has_failed_.exchange(true)) error_ = std::current_exception();
      }
    }
  }

  // All teams together have a helper for each further core, unless one team alone wants more.
  int pool_size() const {
    return std::min<int>(std::max(helpers_.cores, size_) - 1, helpers_.all.size());
  }

  // False if the team is full, or no helper is free.
  bool recruit() {
    if (recruited_ >= size_ - 1) return false;
    if (recruited_++ < size_ - 1) {
      helping_ += kOne;
      for (int left = pool_size(); left > 0; --left) {
        const int index = static_cast<int>(tried_++ % pool_size());
        if (helpers_.all[index].assign(*this, index < helpers_.cores - 1)) return true;
      }
      helping_ -= kOne;
    }
    --recruited_;
    return false;
  }

  void revoke_all() {
    for (int64_t index = std::min<int64_t>(tried_, pool_size()); index-- > 0;) {
      if (helpers_.all[index].revoke(this)) helping_ -= kOne;
    }
  }

  Helpers& helpers_ = singleton<Helpers>();
  const int64_t tasks_;
  const int size_;
  const Body& body_;
  const FloatMode mode_;
  std::atomic<int64_t> next_{0};      // task
  std::atomic<int> recruited_{0};     // helpers
  std::atomic<int64_t> tried_{0};     // helpers of the pool
  std::atomic<int> joined_{0};        // gives each helper its number
  std::atomic<uint32_t> helping_{0};  // kOne for each assigned helper; orders their work
  std::atomic<bool> has_failed_{false};
  std::exception_ptr error_;
};

void Helper::wake() {
  if (is_asleep_ != 0 && is_asleep_.exchange(0) != 0) futex_wake(&is_asleep_);
}

// XLA goes on with whichever thread ends an op, which is often the one on the helper's core. Linux
// would leave the helper queued behind it for a whole matmul, while another core is idle.
void Helper::wake_elsewhere(int core) {
  core_ = -1;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return wake();
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  const bool is_moved = sched_setaffinity(thread_, sizeof(others), &others) == 0;
  wake();
  if (is_moved) sched_setaffinity(thread_, sizeof(allowed), &allowed);
}

bool Helper::assign(Loop& loop, bool may_linger) {
  void* none = nullptr;
  if (loop_ != nullptr || !loop_.compare_exchange_strong(none, &loop)) return false;
  if (const int core = core_; may_linger && core >= 0 && core == sched_getcpu()) {
    wake_elsewhere(core);
  } else {
    wake();
  }
  if (has_thread_ || has_thread_.exchange(true)) return true;
  try {
    std::thread([=, this] { run(may_linger); }).detach();
  } catch (const std::exception&) {
    has_thread_ = false;  // the leader does the work, and revokes the loop
  }
  return true;
}

// A decoding step's matmuls are microseconds apart, and waking takes longer than one of them. So a
// helper polls for a while, and yields to any thread that wants its core.
Loop& Helper::await_loop(bool may_linger) {
  constexpr Time kLinger = 200 * kMicrosecond;
  // System calls would slow a leader that is on the other thread of this core.
  constexpr Time kSpinBeforeYield = 10 * kMicrosecond;
  for (Time start = now();;) {
    if (const int core = sched_getcpu(); core != core_) core_ = core;
    if (spin([&] { return loop_ != nullptr; })) {
      if (void* loop = loop_; loop != nullptr && loop_.compare_exchange_strong(loop, this)) {
        return *static_cast<Loop*>(loop);
      }
    } else if (const Time waited = now() - start; may_linger && waited < kLinger) {
      if (waited > kSpinBeforeYield) std::this_thread::yield();
    } else {
      is_asleep_ = 1;
      if (loop_ == nullptr) futex_wait(is_asleep_, 1);
      is_asleep_ = 0;
      start = now();
    }
  }
}

void Helper::run(bool may_linger) {
  pthread_setname_np(pthread_self(), "jaxcoll-helper");
  thread_ = static_cast<pid_t>(syscall(SYS_gettid));
  while (true) {
    Loop& loop = await_loop(may_linger);
    loop.help();
    loop_ = nullptr;  // first, so that the leader's next loop finds this helper free
    loop.leave();
  }
}

}  // namespace

void require_worker() { singleton<Workers>().require_one(); }

void spawn(std::function<void()> job) { singleton<Workers>().submit(std::move(job)); }

Team make_team(int size) {
  return {size, [size](int64_t tasks, const Body& body) { Loop(tasks, size, body).lead(); }};
}

}  // namespace jaxcoll
