#include "cpu/runtime/launches.h"

#include <utility>

namespace jaxcoll {
namespace {

// Numbers this close belong to one program.
constexpr uint32_t kSameProgram = 4096;
constexpr uint32_t kFarStep = 0x9e3779b9;

}  // namespace

Launches::Program& Launches::find(uint32_t run_id) {
  if (current_ != nullptr && current_->run_id == run_id) return *current_;
  auto earlier = programs_.upper_bound(run_id);
  if (earlier == programs_.begin()) earlier = programs_.end();  // ids wrap around
  if (programs_.empty() || run_id - (--earlier)->first >= kSameProgram) {
    return *(current_ = &programs_.emplace(run_id, Program{run_id}).first->second);
  }
  auto node = programs_.extract(earlier);
  node.key() = run_id;
  Program& program = programs_.insert(std::move(node)).position->second;
  if (std::exchange(program.run_id, run_id) != run_id) {
    program.strikes = program.has_failed && !program.renumber ? program.strikes + 1 : 0;
    program.has_failed = false;
    if (std::exchange(program.renumber, false)) {
      program.offset += kFarStep;
      program.distances.clear();
    }
  }
  return *(current_ = &program);
}

Launch Launches::enter(uint32_t run_id) {
  const std::scoped_lock lock(mutex_);
  const Program& program = find(run_id);
  return {run_id + program.offset, program.strikes};
}

std::optional<std::strong_ordering> Launches::compare(const Program& program, int peer,
                                                      uint32_t number) {
  const auto known = program.distances.find(peer);
  const uint32_t distance = known != program.distances.end() ? known->second : 0;
  const uint32_t lead = number - (program.run_id + program.offset + distance);
  if (lead + kSameProgram >= 2 * kSameProgram) return std::nullopt;
  return static_cast<int32_t>(lead) <=> 0;
}

std::optional<std::strong_ordering> Launches::compare(uint32_t run_id, int peer, uint32_t number) {
  const std::scoped_lock lock(mutex_);
  return compare(find(run_id), peer, number);
}

bool Launches::pair(uint32_t run_id, int peer, Launch theirs) {
  const std::scoped_lock lock(mutex_);
  Program& program = find(run_id);
  if (const auto order = compare(program, peer, theirs.number)) return std::is_eq(*order);
  // A peer that gave up on our launch and went on must not be taken for being in it.
  if (theirs.strikes != program.strikes) return false;
  program.distances[peer] = theirs.number - (run_id + program.offset);
  return true;
}

void Launches::fail(uint32_t run_id, bool renumber) {
  const std::scoped_lock lock(mutex_);
  Program& program = find(run_id);
  program.has_failed = true;
  program.renumber |= renumber;
}

}  // namespace jaxcoll
