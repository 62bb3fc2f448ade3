#include "cpu/runtime/launches.h"

#include <algorithm>

#include "protocol/error.h"

namespace jaxcoll {

std::shared_ptr<Launch> Launches::begin(const std::shared_ptr<const Program>& program, int device,
                                        const Run& run) {
  const std::scoped_lock lock(mutex_);
  const auto is_joinable = [&](const std::shared_ptr<Launch>& launch) {
    return launch->run.id == run.id && launch->id.signature == program->signature &&
           launch->program->executable == program->executable &&
           !launch->progress_of(device).has_begun;
  };
  auto found = std::ranges::find_if(running_, is_joinable);
  if (found == running_.end()) {
    end_stopped(*program, run);
    const LaunchId id{program->signature, ++counts_[program->signature]};
    found = running_.insert(running_.end(), std::make_shared<Launch>(id, program, run));
    while (const auto notice = early_.extract(id)) (*found)->add(notice.mapped());
  }
  (*found)->progress_of(device).has_begun = true;
  return *found;
}

// The newest, unless two threads run executables that are alike.
std::shared_ptr<Launch> Launches::find(const Marks& marks, int device, const Run& run) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Launch> best;
  for (const auto& launch : running_) {
    if (!launch->has_call(marks, run.id) ||
        std::ranges::count(launch->program->devices, device) == 0 ||
        !launch->progress_of(device).has_begun) {
      continue;
    }
    if (!best || best->run.caller != run.caller || launch->run.caller == run.caller) best = launch;
  }
  return best;
}

// XLA does not say when something else makes a launch fail. That shows only now, as one that has
// not reached its end.
void Launches::end_stopped(const Program& next, const Run& run) {
  for (size_t i = running_.size(); i-- > 0;) {
    const std::shared_ptr<Launch> launch = running_[i];
    if (!launch->is_followed_by(next, run)) continue;
    for (const int device : launch->program->devices) {
      if (!launch->program->is_marked() || launch->progress_of(device).is_over) continue;
      const std::string cause = cat("the launch failed on device ", device,
                                    " outside jaxcoll, such as in an input or another custom call. "
                                    "That process has the cause");
      fail_on(*launch, device, {cause, false});
    }
    close(*launch);
  }
}

void Launches::end(Launch& launch, int device) {
  // Devices tend to finish at the same moment, so only the last takes the lock.
  if (!launch.end_on(device)) return;
  const std::scoped_lock lock(mutex_);
  close(launch);
}

void Launches::fail(Launch& launch, int device, const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  fail_on(launch, device, failure);
  if (!failure.mismatched.empty()) {
    // A mismatch takes one launch from each process. Each also counts those of the others, so that
    // all agree on every count afterwards.
    for (const LaunchId id : failure.mismatched) skip(id, *launch.program, failure);
    for (const int other : launch.program->devices) fail_on(launch, other, failure);
  }
  if (launch.end_on(device)) close(launch);
}

void Launches::fail_on(Launch& launch, int device, const Failure& failure) {
  const Notice notice{launch.id, device, failure};
  if (!launch.add(notice)) return;
  if (!launch.first_failure_) {
    launch.first_failure_ = failure;
    if (!launch.program->peers.empty()) failed_.insert(launch.id);
    has_failures_ = !failed_.empty();
  }
  // In this order, a peer that finds a message gone also finds the reason.
  for (const int process : launch.program->peers) listener_.tell(process, notice);
  listener_.clean_up(launch.id, device);
}

void Launches::skip(LaunchId id, const Program& program, const Failure& failure) {
  uint64_t& count = counts_[id.signature];
  if (count >= id.number) return;
  count = id.number;
  early_.erase(early_.lower_bound({id.signature, 0}), early_.upper_bound(id));
  for (const int process : program.peers) {
    for (const int device : program.devices) listener_.tell(process, {id, device, failure});
  }
}

void Launches::close(Launch& launch) {
  const auto found = std::ranges::find(running_, &launch, &std::shared_ptr<Launch>::get);
  if (found == running_.end()) return;
  if (launch.first_failure_) {
    // The caller sees the whole launch fail, so nothing of its other devices may stay either.
    for (const int device : launch.program->devices) {
      fail_on(launch, device, *launch.first_failure_);
    }
  }
  running_.erase(found);
}

void Launches::hear(const Notice& notice) {
  const std::scoped_lock lock(mutex_);
  if (notice.launch.number > counts_[notice.launch.signature]) {
    early_.emplace(notice.launch, notice);
    return;
  }
  for (const auto& launch : running_) {
    if (launch->id == notice.launch) launch->add(notice);
  }
  if (notice.failure) listener_.clean_up(notice.launch, notice.device);
}

Launches::Stage Launches::stage_of(LaunchId id) {
  const std::scoped_lock lock(mutex_);
  if (id.number > counts_[id.signature]) return Stage::kAhead;
  const bool runs = std::ranges::any_of(running_, [&](auto& launch) { return launch->id == id; });
  return runs ? Stage::kRunning : Stage::kOver;
}

bool Launches::has_failed(LaunchId id) {
  if (!has_failures_) return false;
  const std::scoped_lock lock(mutex_);
  return failed_.contains(id);
}

// One function can compile differently in two processes, and two functions alike. So programs count
// as different only if both their instructions and their sources are, and each is known to exist in
// both processes.
bool Launches::may_meet(int process, uint64_t signature, uint64_t ours, uint64_t theirs) {
  const std::scoped_lock lock(mutex_);
  const auto have_met = [&](uint64_t a, uint64_t b) {
    return met_.contains({process, signature, a, b});
  };
  const uint64_t change = ours ^ theirs;
  const bool differ = change >> 32 != 0 && change << 32 != 0;
  if (differ && have_met(ours, ours) && have_met(theirs, theirs) && !have_met(ours, theirs)) {
    return false;
  }
  met_.emplace(process, signature, ours, theirs);
  return true;
}

}  // namespace jaxcoll
