#include "cpu/runtime/memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#include "protocol/error.h"

namespace jaxcoll {
namespace {

// The number that follows `label` in a file, or the file's first word when there is no label.
std::optional<size_t> read_number(const std::string& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  size_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

// What a version of control groups calls things. The page cache can be reclaimed, so it is not use.
struct CgroupNames {
  std::string controller;  // between colons, as in /proc/self/cgroup
  std::string mount;
  std::string limit;
  std::string anonymous;
  std::string shared;
};

size_t room_in(const std::string& root, const CgroupNames& names, std::string group) {
  size_t room = std::numeric_limits<size_t>::max();
  // Any ancestor may hold the limit that counts, and a container sees its own group as the root.
  for (;; group.erase(group.rfind('/'))) {
    const std::string folder = cat(root, names.mount, group, "/");
    if (const auto limit = read_number(folder + names.limit)) {
      const size_t used = read_number(folder + "memory.stat", names.anonymous).value_or(0) +
                          read_number(folder + "memory.stat", names.shared).value_or(0);
      room = std::min(room, *limit - std::min(*limit, used));
    }
    if (group.find('/') == std::string::npos) return room;
  }
}

}  // namespace

size_t available_memory(const std::string& root) {
  constexpr size_t kUnknown = std::numeric_limits<size_t>::max() / 1024;
  const CgroupNames versions[] = {
      {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", "total_shmem"},
      {"::", "/sys/fs/cgroup", "memory.max", "anon", "shmem"}};
  size_t bytes = read_number(root + "/proc/meminfo", "MemAvailable:").value_or(kUnknown) * 1024;
  std::string line;
  for (std::ifstream groups(root + "/proc/self/cgroup"); std::getline(groups, line);) {
    line.erase(0, line.find(':'));
    for (const CgroupNames& names : versions) {
      if (!line.starts_with(names.controller)) continue;
      bytes = std::min(bytes, room_in(root, names, line.substr(names.controller.size())));
    }
  }
  return bytes;
}

void require_memory(size_t bytes) {
  if (bytes < (size_t{16} << 20)) return;  // not worth reading several files for
  if (const size_t available = available_memory(); bytes > available) {
    throw Error("out of memory: ", bytes, " bytes are needed and ", available, " are available");
  }
}

}  // namespace jaxcoll
