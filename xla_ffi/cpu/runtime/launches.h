// Which launch of a peer is the same as this device's.
//
// XLA's run id is a program's fingerprint plus the number of times that this process has launched
// it. Fingerprints are usually equal across processes, but differ with the caller's line number,
// and between a compiled and a cached copy. So far-apart ids are paired when they first meet, and
// keep that distance from then on. From JAX 0.12.2, programs that differ only in the attributes of
// custom calls have one fingerprint, and count as one program here.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

namespace jaxcoll {

struct Launch {
  uint32_t number;
  uint32_t strikes;  // failed launches of the program just before this one
};

class Launches {
 public:
  // The launch that XLA calls `run_id`.
  Launch enter(uint32_t run_id);

  // How the launch of the device `peer` lies to this one's. Nothing, if they have never been
  // paired.
  std::optional<std::strong_ordering> compare(uint32_t run_id, int peer, uint32_t number);
  // Whether the two are the same, pairing them if they can be.
  bool pair(uint32_t run_id, int peer, Launch theirs);

  // A launch that met another program was counted here but not there. With `renumber`, the next one
  // starts afresh, or this program could never be matched again.
  void fail(uint32_t run_id, bool renumber);

 private:
  struct Program {
    uint32_t run_id;  // the latest
    uint32_t offset = 0;
    uint32_t strikes = 0;
    bool has_failed = false;
    bool renumber = false;
    std::map<int, uint32_t> distances{};  // to each peer's numbers
  };

  Program& find(uint32_t run_id);
  static std::optional<std::strong_ordering> compare(const Program& program, int peer,
                                                     uint32_t number);

  std::mutex mutex_;
  std::map<uint32_t, Program> programs_;  // by latest run id
  Program* current_ = nullptr;
};

}  // namespace jaxcoll
