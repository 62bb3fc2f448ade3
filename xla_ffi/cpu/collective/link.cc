#include "cpu/collective/link.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/os/scratch.h"
#include "cpu/transport/peers.h"

namespace jaxcoll {
namespace {

// Up to here two copies cost less than a system call, or than asking the owner for its help.
constexpr size_t kDirectBytes = size_t{16} << 10;
constexpr size_t kEagerBytes = size_t{64} << 10;
constexpr size_t kChunkBytes = size_t{64} << 10;
constexpr size_t kRingBytes = size_t{2} << 20;

// What the kernel copies at once, and is then summed from the L2 cache. Ranks need not agree on it,
// as they may not on unlike cores.
size_t direct_chunk_bytes() {
  static const size_t l2 = std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 0L);
  return std::bit_floor(std::clamp(l2 / 4, size_t{128} << 10, size_t{512} << 10));
}

// Peers are most likely allowed what this process is.
bool expects_direct_read(const Group& group, const Pieces& pieces) {
  return settings.direct_reads && pieces.outer == 1 && pieces.run > kDirectBytes &&
         std::ranges::all_of(group.processes,
                             [](auto* process) { return process->readable.load(); });
}

}  // namespace

Link::Link(Call& call, uint64_t key)
    : call_(call),
      group_(call.group),
      meeting_(
          call, key,
          kRequestsAt + (group_.is_local ? 0 : kMaxRounds * sizeof(ReadRequest) * group_.size())),
      staging_(group_.self().state<Staging>()) {}

Link::~Link() {
  // Only after a failure. A slow peer may yet serve into the ring, so it is never used again.
  if (ring_.offset != 0) group_.self().process.segment.discard(ring_);
  unreserve();
}

void Link::unreserve() {
  if (!std::exchange(is_reserved_, false)) return;
  staging_.ring_bytes -= ring_bytes_;
  group_.self().process.notify();
}

Link::Descriptor& Link::descriptor_of(int round, int rank) const {
  return reinterpret_cast<Descriptor*>(meeting_.body(rank))[round];
}

ReadRequest& Link::request_of(int round, int owner, int reader) const {
  auto* all = reinterpret_cast<ReadRequest*>(meeting_.body(owner) + kRequestsAt);
  return all[round * group_.size() + reader];
}

int Link::expose(const Pieces& pieces, size_t valid, int64_t value) {
  Descriptor descriptor{pieces, 0, value, nullptr, call_.site.marks().digest};
  const bool skip_own = pieces.outer == 1 && pieces.parts > 1;
  const size_t own = skip_own ? pieces.bytes_before(group_.rank, valid) : 0;
  const Segment& segment = group_.self().process.segment;
  if (rounds_ == 0 && valid <= kInlineBytes) {
    descriptor.eager = segment.offset_of(meeting_.body(group_.rank) + kDescriptorBytes);
    meeting_.expect_to_read(kDescriptorBytes + valid);
  } else if (!group_.is_local && valid - own <= kEagerBytes &&
             !expects_direct_read(group_, pieces)) {
    descriptor.eager = meeting_.room_for_copy(valid);
  }
  if (descriptor.eager != 0) {
    const Layout to = Layout::dense(segment.at(descriptor.eager), valid);
    const Layout from = Layout::dense(pieces.base, valid);
    const size_t gap = skip_own ? std::min(valid, pieces.start(group_.rank)) : valid;
    copy(to, 0, from, 0, gap);
    copy(to, gap + own, from, gap + own, valid - gap - own);
  }
  return publish(descriptor);
}

int Link::expose(std::span<const Layout> piece_for_each_rank) {
  return publish({{}, 0, 0, piece_for_each_rank.data(), call_.site.marks().digest});
}

int Link::publish(const Descriptor& descriptor) {
  descriptor_of(rounds_, group_.rank) = descriptor;
  is_all_copied_ &= descriptor.eager != 0;
  if (!group_.is_local && descriptor.eager == 0) {
    may_serve_ = true;
    for (int rank = 0; rank < group_.size(); ++rank) {
      ReadRequest& request = *new (&request_of(rounds_, group_.rank, rank)) ReadRequest{};
      request.piece =
          descriptor.listed != nullptr ? descriptor.listed[rank] : descriptor.pieces.piece(rank);
      request.piece_bytes = request.piece.size();
    }
  }
  meeting_.publish();
  return rounds_++;
}

bool Link::is_mapped(int round, int rank) const {
  return group_.members[rank].device->is_local || descriptor_of(round, rank).eager != 0;
}

Layout Link::piece_from(int round, int rank) const {
  const Descriptor& descriptor = descriptor_of(round, rank);
  if (!is_mapped(round, rank)) return request_of(round, rank, group_.rank).piece;
  if (descriptor.listed != nullptr) return descriptor.listed[group_.rank];
  Pieces pieces = descriptor.pieces;
  const Device& owner = *group_.members[rank].device;
  if (descriptor.eager != 0 && rank != group_.rank)
    pieces.base = owner.process.segment.at(descriptor.eager);
  return pieces.piece(group_.rank);
}

size_t Link::exposed_bytes(int round, int rank) const {
  return is_mapped(round, rank) ? piece_from(round, rank).size()
                                : request_of(round, rank, group_.rank).piece_bytes;
}

Task Link::meet(int round) {
  awaited_ = round + 1;
  return reach(Goal::kRound);
}

bool Link::pull_directly(int round, int rank, const Pull& pull) {
  const Layout from = piece_from(round, rank);
  return pull.bytes > kDirectBytes && from.is_dense() && pull.to.is_dense() &&
         read_directly(group_.members[rank].device->process, pull.to.base + pull.to_position,
                       from.base + pull.from_position, pull.bytes);
}

// Calls `use(begin, end)` each time that `staged_` has those bytes of every rank's pull.
template <typename Use>
Task Link::read_staged(int round, std::span<const int> ranks, std::span<const Pull> pulls,
                       Use use) {
  const size_t chunk =
      std::min(kChunkBytes, std::bit_floor(kRingBytes / kRingDepth / ranks.size()));
  const size_t share = kRingDepth * chunk;
  ring_bytes_ = std::bit_ceil(share * ranks.size());
  co_await reach(Goal::kRing);
  ring_ = staging_.pool.take(ring_bytes_);
  size_t longest = 0;
  for (const int rank : ranks) {
    const StagedRead read(
        request_of(round, rank, group_.rank), group_.members[rank].device->process,
        ring_.offset + staged_.size() * share, chunk, pulls[rank].from_position, pulls[rank].bytes);
    staged_.push_back({rank, read});
    longest = std::max(longest, pulls[rank].bytes);
  }
  for (size_t done = 0; done < longest; done += chunk) {
    co_await reach(Goal::kChunks);
    use(done, std::min(done + chunk, longest));
    for (auto& [rank, read] : staged_) {
      if (done < pulls[rank].bytes) read.next();
    }
  }
  staged_.clear();
  staging_.pool.give(std::exchange(ring_, {}));
  unreserve();
}

Task Link::pull(int round, std::span<const Pull> pulls) {
  size_t total = 0;
  for (const Pull& pull : pulls) total += pull.bytes;
  const Stores stores = stores_for(total, group_.size());
  const auto copy_from = [&](int rank) {
    const Pull& pull = pulls[rank];
    copy(pull.to, pull.to_position, piece_from(round, rank), pull.from_position, pull.bytes,
         stores);
  };
  copy_from(group_.rank);  // while the others arrive
  co_await meet(round);
  std::vector<int> unmapped;
  // Each rank starts at its neighbour, so that they do not all read the same memory at once.
  for (int step = 1; step < group_.size(); ++step) {
    const int rank = (group_.rank + step) % group_.size();
    if (pulls[rank].bytes == 0) continue;
    if (is_mapped(round, rank)) {
      copy_from(rank);
    } else if (!pull_directly(round, rank, pulls[rank])) {
      unmapped.push_back(rank);
    }
  }
  if (unmapped.empty()) co_return;
  const auto copy_chunks = [&](size_t begin, size_t end) {
    for (const auto& [rank, read] : staged_) {
      const Pull& pull = pulls[rank];
      if (begin >= pull.bytes) continue;
      const size_t step = std::min(end, pull.bytes) - begin;
      copy(pull.to, pull.to_position + begin, Layout::dense(read.chunk(), step), 0, step, stores);
    }
  };
  co_await read_staged(round, unmapped, pulls, copy_chunks);
}

Task Link::combine(int round, size_t position, size_t bytes, const Consumer& consume) {
  co_await meet(round);
  const int ranks = group_.size();
  PerRank<Layout> pieces(ranks);
  std::vector<int> unmapped;
  for (int rank = 0; rank < ranks; ++rank) {
    pieces[rank] = piece_from(round, rank);
    if (!is_mapped(round, rank)) unmapped.push_back(rank);
  }
  Combiner combiner(pieces, position, consume);
  size_t done = 0;
  if (unmapped.empty()) {
    combiner.show(0, bytes);
    co_return;
  }
  if (bytes > kDirectBytes && combiner.is_dense())
    done = combine_directly(combiner, unmapped, bytes);
  if (done == bytes) co_return;

  const std::vector<Pull> pulls(ranks, Pull{{}, 0, position + done, bytes - done});
  const auto show_chunks = [&](size_t begin, size_t end) {
    for (const auto& [rank, read] : staged_) combiner.use_copy(rank, read.chunk());
    combiner.show(done + begin, done + end);
  };
  co_await read_staged(round, unmapped, pulls, show_chunks);
}

// Returns how far it got before the kernel refused.
size_t Link::combine_directly(Combiner& combiner, std::span<const int> unmapped, size_t bytes) {
  const size_t chunk = std::min(direct_chunk_bytes(), std::bit_floor(kRingBytes / unmapped.size()));
  const size_t room = std::min(chunk, bytes);
  const Scratch copies(room * unmapped.size());
  for (size_t done = 0; done < bytes; done += chunk) {
    const size_t step = std::min(chunk, bytes - done);
    std::byte* copy = copies.data();
    for (const int rank : unmapped) {
      Process& owner = group_.members[rank].device->process;
      if (!read_directly(owner, copy, combiner.address(rank, done), step)) return done;
      combiner.use_copy(rank, copy);
      copy += room;
    }
    combiner.show(done, done + step);
  }
  return bytes;
}

Task Link::close() { return has_doubter() ? agree_and_leave() : leave(); }

Task Link::agree_and_leave() {
  co_await reach(Goal::kAgreement);
  co_await leave();
}

Task Link::leave() {
  stop_if_a_rank_gave_up();  // what the kernel read from a rank that gave up may be anything
  if (!group_.is_local && !call_.is_guest()) check_programs();
  meeting_.leave();
  if (!is_all_copied_) return reach(Goal::kClose);
  meeting_.outlive_op();
  return {};
}

Task Link::reach(Goal goal) {
  goal_ = goal;
  return advance() ? Task() : await_goal();
}

Task Link::await_goal() {
  do {
    stop_if_a_rank_gave_up();
    co_await call_.until(*this);
  } while (!advance());
}

// Serves readers until the goal is reached. False if they run out of requests first.
bool Link::advance() {
  while (true) {
    const bool served = serve(false);
    if (is_reached()) return true;
    if (!served) return false;
  }
}

bool Link::is_reached() {
  switch (goal_) {
    case Goal::kRound:
      if (met_ < awaited_ && meeting_.all_published(awaited_)) met_ = awaited_;
      return met_ >= awaited_;
    case Goal::kRing:
      return is_reserved_ = is_reserved_ || staging_.try_reserve_ring(ring_bytes_);
    case Goal::kChunks:
      return std::ranges::all_of(staged_, [](auto& source) { return source.read.has_chunk(); });
    case Goal::kAgreement:
      return !has_doubter();
    case Goal::kClose:
      return meeting_.all_left();
  }
  return false;
}

// Produces a chunk for each reader that wants one.
bool Link::serve(bool only_look) {
  if (!may_serve_) return false;
  bool any = false;
  for (int round = 0; round < rounds_; ++round) {
    if (descriptor_of(round, group_.rank).eager != 0) continue;
    for (int rank = 0; rank < group_.size(); ++rank) {
      ReadRequest& request = request_of(round, group_.rank, rank);
      if (!request.is_wanted()) continue;
      if (only_look) return true;
      request.serve(group_.members[rank].device->process);
      any = true;
    }
  }
  return any;
}

void Link::stop_if_a_rank_gave_up() {
  const int rank = meeting_.rank_that_gave_up();
  if (rank < 0) return;
  receive_statuses();
  call_.fail(call_.launch->failure_of(group_.members[rank].id)
                 .value_or(Failure{cat(call_.describe(rank), " failed in this call")}));
}

void Link::check_programs() {
  const Program& program = *call_.launch->program;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Device& member = *group_.members[rank].device;
    const uint64_t digest = descriptor_of(0, rank).digest;
    if (member.is_local || group_.allowed_digests[rank] == digest) continue;
    if (!launches().may_meet(member.process.index, program.signature, program.marks.digest,
                             digest)) {
      call_.fail({cat("the ranks run different programs: ", call_.describe(rank), " has launched ",
                      "another function with the same collectives. All processes must launch the ",
                      "same function")});
    }
    group_.allowed_digests[rank] = digest;
  }
}

bool Link::ready() { return is_reached() || serve(true) || meeting_.rank_that_gave_up() >= 0; }

bool Link::has_doubter() const {
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank && meeting_.doubts(rank)) return true;
  }
  return false;
}

// The doubt stays if this rank fails, until its peers can find the reason.
bool Link::give_up() {
  meeting_.set_doubt(true);
  if (!ready()) return true;
  meeting_.set_doubt(false);
  return false;
}

Need Link::need(int rank) const {
  if (rank == group_.rank) return Need::kNone;
  // A rank also leaves our slot when it fails, so that says nothing while we need its own.
  if (goal_ == Goal::kClose) return meeting_.has_left(rank) ? Need::kNone : Need::kMissing;
  // A doubt delays only the agreement. Earlier, it shows a rank that is timing out as this one is.
  if (goal_ == Goal::kAgreement && meeting_.doubts(rank)) return Need::kMissing;
  const auto is_awaited = [rank](const Staged& source) {
    return source.rank == rank && !source.read.has_chunk();
  };
  const bool is_missing = goal_ == Goal::kRound ? !meeting_.has_published(rank, awaited_)
                                                : std::ranges::any_of(staged_, is_awaited);
  return is_missing ? Need::kMissing : Need::kPresent;
}

std::string Link::purpose() const {
  return meeting_.is_complete() ? "to finish the call" : "to make the same call";
}

}  // namespace jaxcoll
