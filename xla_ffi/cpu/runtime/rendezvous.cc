#include "cpu/runtime/rendezvous.h"

#include <thread>

#include "cpu/runtime/device_state.h"

namespace jaxcoll {
namespace {

// Slot::state, from the lowest bit up: readers attached in the owner's process, readers attached
// elsewhere, readers that have left, the phase, and a generation against reuse of the slot.
constexpr uint64_t kNear = 1;
constexpr uint64_t kFar = kNear << 10;
constexpr uint64_t kLeft = kFar << 10;
constexpr uint64_t kPhase = kLeft << 10;
constexpr uint64_t kGeneration = kPhase << 2;

// A slot that all have left stays open, but matches nobody. Only a failure closes one.
enum Phase : uint8_t { kFilling, kOpen, kClosed };

uint64_t count(uint64_t state, uint64_t field) { return state / field % 1024; }
Phase phase(uint64_t state) { return static_cast<Phase>(state / kPhase % 4); }

// Claims are private, since each write to a slot takes its cache line from a polling peer.
std::atomic<bool>& is_claimed(const Device& self, const Slot& slot) {
  return self.local->claimed[&slot - self.endpoint.slots.data()];
}

void recycle(const Device& self, const Slot& slot) {
  is_claimed(self, slot).store(false, std::memory_order_release);
}

uint64_t bit(int rank) { return uint64_t{1} << (rank % 64); }

Slot& probe(const Device& device, uint64_t key, uint32_t distance) {
  return device.endpoint.slots[(key + distance) % kMaxPending];
}

void reclaim_abandoned(const Device& self) {
  DeviceState& state = *self.local;
  const std::scoped_lock lock(state.mutex);
  std::erase_if(state.abandoned, [&](const Abandoned& abandoned) {
    if (count(abandoned.slot->state, kFar) != 0) return false;
    for (const Block block : abandoned.blocks) state.pool.give(block);
    recycle(self, *abandoned.slot);
    return true;
  });
  state.has_abandoned = !state.abandoned.empty();
}

}  // namespace

Rendezvous::Rendezvous(Call& call, uint64_t key, size_t body_bytes)
    : group_(call.group),
      key_(mix(mix(call.launch->id.signature, group_.id), key)),
      launch_(static_cast<uint32_t>(call.launch->id.number)),
      peers_(group_.size()),
      absent_(group_.size() - 1) {
  if (group_.size() > kMaxRanks) {
    throw Error("a group of ", group_.size(), " ranks is over the limit of ", kMaxRanks);
  }
  for (int rank = 0; rank < group_.size(); ++rank) call.member(rank);
  if (!group_.is_local && !call.launch->program->is_marked()) throw Error(kUnmarked);
  Device& self = group_.self();
  if (self.local->has_abandoned) reclaim_abandoned(self);
  body_ = self.local->pool.take(body_bytes);
  __builtin_prefetch(&probe(self, key_, 0), 1);
  peers_[group_.rank].body = self.process.segment.at(body_.offset);
}

void Rendezvous::claim() {
  Device& self = group_.self();
  for (uint32_t distance = 0; distance < kMaxPending; ++distance) {
    Slot& slot = probe(self, key_, distance);
    if (is_claimed(self, slot).exchange(true)) continue;
    auto& max_probe = self.endpoint.max_probe;
    for (uint32_t seen = max_probe; seen < distance;)
      max_probe.compare_exchange_weak(seen, distance);
    slot_ = peers_[group_.rank].slot = &slot;
    return;
  }
  throw Error("more than ", kMaxPending, " collectives are pending on this device");
}

void Rendezvous::publish() {
  if (rounds_ > 0) {
    slot_->rounds = ++rounds_;
  } else {
    claim();
    rounds_ = 1;
    // Release, not relaxed: a reader that sees one of these must also see the new generation.
    constexpr auto kOrder = std::memory_order_release;
    const uint64_t fresh = (slot_->state / kGeneration + 1) * kGeneration;
    slot_->state.store(fresh, kOrder);
    slot_->key.store(key_, kOrder);
    slot_->launch.store(launch_, kOrder);
    slot_->rounds.store(1, kOrder);
    slot_->body.store(body_.offset, kOrder);
    for (auto& word : slot_->left) word.store(0, kOrder);
    slot_->state = fresh + kOpen * kPhase;
  }
  ring();
}

bool Rendezvous::attach(int rank) {
  const Device& device = *group_.members[rank];
  const uint64_t reader = device.local != nullptr ? kNear : kFar;
  const uint32_t max_probe = device.endpoint.max_probe;
  for (uint32_t distance = 0; distance <= max_probe; ++distance) {
    Slot& slot = probe(device, key_, distance);
    uint64_t state = slot.state;
    while (phase(state) == kOpen && slot.key == key_ && slot.launch == launch_ &&
           (slot.left[group_.rank / 64] & bit(group_.rank)) == 0) {
      std::byte* body = device.process.segment.at(slot.body);
      for (size_t at = 0; at < hot_bytes_; at += 64) __builtin_prefetch(body + at);
      // Fails if the slot has changed hands since `state` was read.
      if (slot.state.compare_exchange_weak(state, state + reader)) {
        peers_[rank] = {&slot, body};
        --absent_;
        return true;
      }
    }
  }
  return false;
}

bool Rendezvous::has_published(int rank, uint32_t rounds) const {
  return is_attached(rank) && (rounds == 1 || peers_[rank].slot->rounds >= rounds);
}

bool Rendezvous::all_published(uint32_t rounds) {
  bool all = true;
  for (int rank = 0; rank < group_.size(); ++rank) {
    all &= (is_attached(rank) || attach(rank)) && has_published(rank, rounds);
  }
  return all;
}

int Rendezvous::rank_that_gave_up() const {
  if (left_) return -1;  // their slots are no longer ours to look at
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (is_attached(rank) && phase(peers_[rank].slot->state) == kClosed) return rank;
  }
  return -1;
}

void Rendezvous::leave() {
  if (std::exchange(left_, true)) return;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == group_.rank || !is_attached(rank)) continue;
    Slot& slot = *peers_[rank].slot;
    slot.left[group_.rank / 64] |= bit(group_.rank);
    slot.state += kLeft - (group_.members[rank]->local != nullptr ? kNear : kFar);
  }
  ring();
}

bool Rendezvous::has_left(int rank) const { return (slot_->left[rank / 64] & bit(rank)) != 0; }

bool Rendezvous::all_left() const { return count(slot_->state, kLeft) + 1 == peers_.size(); }

void Rendezvous::ring() const {
  for (const Process* process : group_.processes) process->ring();
}

void Rendezvous::abandon() {
  DeviceState& state = *group_.self().local;
  slot_->state += kPhase;
  ring();
  leave();
  // These readers hold pointers into XLA's buffers. Each is running, or is about to be woken.
  while (count(slot_->state, kNear) != 0)
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  held_.push_back(body_);
  {
    const std::scoped_lock lock(state.mutex);
    state.abandoned.push_back({slot_, std::move(held_)});
  }
  reclaim_abandoned(group_.self());
}

Rendezvous::~Rendezvous() {
  if (rounds_ > 0 && !(left_ && all_left())) {
    abandon();
    return;
  }
  Pool& pool = group_.self().local->pool;
  if (slot_ != nullptr) recycle(group_.self(), *slot_);
  pool.give(body_);
  for (const Block block : held_) pool.give(block);
}

}  // namespace jaxcoll
