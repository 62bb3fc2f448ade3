#include "cuda/siblings.h"

#include <limits>
#include <map>

namespace jaxcoll::gpu {
namespace {

constexpr int kEnded = std::numeric_limits<int>::max();
// A sibling may be in another branch, and so never come.
constexpr std::chrono::seconds kLongestFirstRun{10};

struct Gathering {
  uint64_t number = 0;
  int64_t run_id = 0;
  Mask present = 0;
};

std::mutex mutex;
std::condition_variable arrived;
std::map<uint64_t, Gathering> latest;  // by signature

}  // namespace

LaunchId count_launch(uint64_t signature, int64_t run_id, int seat, Mask seats, double seconds) {
  std::unique_lock lock(mutex);
  Gathering& gathering = latest[signature];
  if (gathering.present == 0 || gathering.run_id != run_id || has(gathering.present, seat)) {
    gathering = {gathering.number + 1, run_id, 0};
  }
  gathering.present |= bit(seat);
  const uint64_t number = gathering.number;
  arrived.notify_all();
  arrived.wait_for(lock, std::chrono::duration<double>(seconds),
                   [&] { return gathering.number != number || gathering.present == seats; });
  return {signature, number};
}

bool FirstRun::is_over(int seat) {
  const std::scoped_lock lock(mutex_);
  return steps_[seat] == kEnded;
}

void FirstRun::meet(int seat, Mask seats) { advance(seat, seats, false); }
void FirstRun::end(int seat, Mask seats) { advance(seat, seats, true); }

void FirstRun::advance(int seat, Mask seats, bool is_last) {
  std::unique_lock lock(mutex_);
  if (steps_[seat] == kEnded) return;
  steps_[seat] = is_last ? kEnded : steps_[seat] + 1;
  advanced_.notify_all();
  const bool have_come = advanced_.wait_for(lock, kLongestFirstRun, [&] {
    for (int other = 0; other < kMaxDevices; ++other) {
      if (has(seats, other) && steps_[other] < steps_[seat]) return false;
    }
    return true;
  });
  if (!have_come) steps_[seat] = kEnded;
}

}  // namespace jaxcoll::gpu
