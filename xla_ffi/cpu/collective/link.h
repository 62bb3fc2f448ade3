// The transport under every collective: each rank exposes memory, and its peers pull from it.
#pragma once

#include <span>
#include <vector>

#include "cpu/collective/combiner.h"
#include "cpu/collective/rendezvous.h"
#include "cpu/collective/staging.h"
#include "protocol/pieces.h"

namespace jaxcoll {

// Bytes of the piece that one rank exposes to this one, and where they go.
struct Pull {
  Layout to;
  size_t to_position = 0;
  size_t from_position = 0;
  size_t bytes = 0;
};

// Small data is copied to shared memory at once, so its op need not wait for the readers. A
// large one is read in place within a process, and across processes by the kernel or staged on
// request.
//
// Exposed memory must outlive the link, so declare the link last.
class Link : private Watch {
 public:
  static constexpr int kMaxRounds = 2;

  explicit Link(Call& call) : Link(call, call.site.marks().call) {}
  Link(Call& call, uint64_t key);
  ~Link() override;

  // Each `expose` starts a round, and returns its number. Only the first `valid` bytes are read.
  // `value` is for the other ranks to see.
  int expose(const Pieces& pieces, size_t valid, int64_t value = 0);
  int expose(const Pieces& pieces) { return expose(pieces, pieces.bytes()); }
  int expose(std::span<const Layout> piece_for_each_rank);

  // Waits until all have exposed this round's memory. The next three need that; reads imply it.
  Task meet(int round);
  int64_t exposed_value(int round, int rank) const { return descriptor_of(round, rank).value; }
  size_t exposed_bytes(int round, int rank) const;
  // If the rank is in another process, the addresses may be too.
  Layout piece_from(int round, int rank) const;

  // One pull for each rank.
  Task pull(int round, std::span<const Pull> pulls);

  // Shows `consume` the same stretch of all ranks' pieces, bit by bit.
  Task combine(int round, size_t position, size_t bytes, const Consumer& consume);

  // Returns when no peer needs this rank's memory any more.
  Task close();

 private:
  struct alignas(64) Descriptor {
    Pieces pieces;
    uint64_t eager;  // where a copy of the array lies in the owner's segment, or 0
    int64_t value;
    const Layout* listed;  // instead of `pieces`
    uint64_t digest;       // of the owner's program
  };
  // A body holds the descriptors. Room for a small array follows, and across processes the read
  // requests.
  static constexpr size_t kDescriptorBytes = kMaxRounds * sizeof(Descriptor);
  static constexpr size_t kInlineBytes = 2048;
  static constexpr size_t kRequestsAt = kDescriptorBytes + kInlineBytes;

  struct Staged {
    int rank;
    StagedRead read;
  };
  enum class Goal : uint8_t { kRound, kRing, kChunks, kAgreement, kClose };

  bool ready() override;
  Need need(int rank) const override;
  std::string purpose() const override;
  bool give_up() override;
  bool is_collective() const override { return !meeting_.is_complete(); }
  bool is_imminent() const override { return meeting_.is_complete(); }

  int publish(const Descriptor& descriptor);
  Descriptor& descriptor_of(int round, int rank) const;
  ReadRequest& request_of(int round, int owner, int reader) const;
  bool is_mapped(int round, int rank) const;
  bool pull_directly(int round, int rank, const Pull& pull);
  size_t combine_directly(Combiner& combiner, std::span<const int> unmapped, size_t bytes);
  template <typename Use>
  Task read_staged(int round, std::span<const int> ranks, std::span<const Pull> pulls, Use use);
  void unreserve();

  Task leave();
  Task agree_and_leave();
  Task reach(Goal goal);
  Task await_goal();
  bool advance();
  bool is_reached();
  bool serve(bool only_look);
  void stop_if_a_rank_gave_up();
  void check_programs();
  bool has_doubter() const;

  Call& call_;
  const Group& group_;
  Rendezvous meeting_;
  Staging& staging_;
  Block ring_;
  size_t ring_bytes_ = 0;
  bool is_reserved_ = false;  // that much, of `staging_`
  std::vector<Staged> staged_;
  int rounds_ = 0;
  int met_ = 0;
  int awaited_ = 0;
  bool may_serve_ = false;
  bool is_all_copied_ = true;
  Goal goal_ = Goal::kRound;
};

}  // namespace jaxcoll
