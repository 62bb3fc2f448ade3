// Launch numbers that stay equal across processes.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace jaxcoll {

// XLA's run id is a program's fingerprint plus the number of times that this process has launched
// it, so ids this close belong to one program.
inline constexpr uint32_t kSameProgram = 4096;

// A launch that met a different program was counted by some processes only. They take it back, or
// that program could never be matched again.
class Launches {
 public:
  uint32_t number(uint32_t run_id) {
    if (!any_) return run_id;
    const std::scoped_lock lock(mutex_);
    const Debt* debt = follow(run_id);
    if (debt == nullptr) return run_id;
    return run_id - debt->launches + (debt->withdrawn == run_id ? 1 : 0);
  }

  void withdraw(uint32_t run_id) {
    const std::scoped_lock lock(mutex_);
    Debt* debt = follow(run_id);
    if (debt == nullptr) {
      debts_.push_back({run_id, run_id, 1});
    } else if (debt->withdrawn != run_id) {
      debt->withdrawn = run_id;
      ++debt->launches;
    }
    any_ = true;
  }

 private:
  struct Debt {
    uint32_t latest;
    uint32_t withdrawn;  // the last one; it keeps its number while it runs
    uint32_t launches;
  };

  Debt* follow(uint32_t run_id) {
    for (Debt& debt : debts_) {
      if (run_id - debt.latest >= kSameProgram) continue;
      debt.latest = run_id;
      return &debt;
    }
    return nullptr;
  }

  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::vector<Debt> debts_;
};

}  // namespace jaxcoll
