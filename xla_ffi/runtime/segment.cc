#include "runtime/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <optional>
#include <system_error>

#include "runtime/error.h"

namespace jaxcoll {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

// The number that follows `label` in a file, or the file's first word when there is no label.
std::optional<size_t> read_number(const std::string& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  size_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

size_t available_memory() {
  constexpr size_t kUnknown = std::numeric_limits<size_t>::max() / 1024;
  size_t bytes = read_number("/proc/meminfo", "MemAvailable:").value_or(kUnknown) * 1024;
  std::string line;
  for (std::ifstream groups("/proc/self/cgroup"); std::getline(groups, line);) {
    if (!line.starts_with("0::")) continue;
    // Any ancestor may hold the limit that counts.
    for (std::string group = line.substr(3);; group.erase(group.rfind('/'))) {
      const std::string folder = "/sys/fs/cgroup" + group;
      if (const auto limit = read_number(folder + "/memory.max")) {
        const size_t used = read_number(folder + "/memory.stat", "anon").value_or(0) +
                            read_number(folder + "/memory.stat", "shmem").value_or(0);
        bytes = std::min(bytes, *limit - std::min(*limit, used));
      }
      if (group.find('/') == std::string::npos) break;
    }
  }
  return bytes;
}

flock whole_file_lock() {
  flock lock{};
  lock.l_type = F_WRLCK;
  return lock;
}

}  // namespace

void require_memory(size_t bytes) {
  if (bytes < (size_t{16} << 20)) return;  // not worth reading three files for
  if (const size_t available = available_memory(); bytes > available) {
    throw Error("out of memory: ", bytes, " bytes are needed and ", available, " are available");
  }
}

Segment::Segment(int fd, size_t size) : size_(size), fd_(fd) {
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
  if (base == MAP_FAILED) {
    const std::string reason = last_error();
    close(fd);
    throw Error("cannot reserve ", size, " bytes of address space for the heap: ", reason,
                ". Raise `ulimit -v`");
  }
  madvise(base, size, MADV_DONTDUMP);
  base_ = static_cast<std::byte*>(base);
}

Segment Segment::create() {
  // Address space only. The spare part covers rounding and signal counters, which stay sparse.
  const size_t size = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) + (size_t{8} << 30);
  const int fd = memfd_create("jaxcoll", MFD_CLOEXEC);
  // The kernel drops this lock when the process dies, even while it is an unreaped zombie.
  flock lock = whole_file_lock();
  if (fd < 0 || fchmod(fd, S_IRUSR | S_IWUSR) != 0 || fcntl(fd, F_SETLK, &lock) != 0 ||
      ftruncate(fd, static_cast<off_t>(size)) != 0) {
    const std::string reason = last_error();
    if (fd >= 0) close(fd);
    throw Error("cannot create the heap, a sparse memfd of ", size, " bytes: ", reason);
  }
  return {fd, size};
}

Segment Segment::open(int pid, int fd) {
  const std::string path = cat("/proc/", pid, "/fd/", fd);
  const int opened = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  struct stat status{};
  if (opened < 0 || fstat(opened, &status) != 0) {
    throw Error("cannot open a peer's heap at ", path, ": ", last_error(),
                ". Give processes that may not share memory different values of JAXCOLL_HOST");
  }
  return {opened, static_cast<size_t>(status.st_size)};
}

void Segment::commit(Block block) const {
  require_memory(block.bytes);
  // A signal undoes the whole call, so large blocks go in steps.
  constexpr size_t kStep = size_t{16} << 20;
  for (size_t done = 0; done < block.bytes;) {
    const size_t step = std::min(kStep, block.bytes - done);
    if (fallocate(fd_, 0, static_cast<off_t>(block.offset + done), static_cast<off_t>(step)) == 0) {
      done += step;
    } else if (errno != EINTR) {
      throw Error("out of memory: cannot back ", block.bytes, " bytes of heap: ", last_error());
    }
  }
}

void Segment::discard(Block block) const {
  fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(block.offset),
            static_cast<off_t>(block.bytes));
}

bool Segment::creator_is_alive() const {
  flock lock = whole_file_lock();
  return fcntl(fd_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace jaxcoll
