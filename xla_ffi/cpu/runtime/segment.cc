#include "cpu/runtime/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include "cpu/runtime/cgroups.h"
#include "protocol/error.h"

namespace jaxcoll {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

std::string memfd_name(uint64_t nonce) { return cat("jaxcoll-", nonce, "-heap"); }

flock whole_file_lock() {
  flock lock{};
  lock.l_type = F_WRLCK;
  return lock;
}

}  // namespace

Segment::Segment(int fd, size_t size, uint64_t nonce) : size_(size), fd_(fd), nonce_(nonce) {
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
  if (base == MAP_FAILED) {
    const std::string reason = last_error();
    close(fd);
    throw Error("cannot reserve ", size, " bytes of address space for the heap: ", reason,
                ". Raise `ulimit -v`");
  }
  madvise(base, size, MADV_DONTDUMP);
  madvise(base, size, MADV_DONTFORK);
  base_ = static_cast<std::byte*>(base);
}

Segment Segment::create() {
  // Address space only. The spare part covers rounding and signal counters, which stay sparse.
  const size_t size = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) + (size_t{8} << 30);
  std::random_device random("/dev/urandom");
  const uint64_t nonce = uint64_t{random()} << 32 | random();
  const int fd = memfd_create(memfd_name(nonce).c_str(), MFD_CLOEXEC);
  // The kernel drops this lock when the process dies, even while it is an unreaped zombie.
  flock lock = whole_file_lock();
  if (fd < 0 || fchmod(fd, S_IRUSR | S_IWUSR) != 0 || fcntl(fd, F_SETLK, &lock) != 0 ||
      ftruncate(fd, static_cast<off_t>(size)) != 0) {
    const std::string reason = last_error();
    if (fd >= 0) close(fd);
    throw Error("cannot create the heap, a sparse memfd of ", size, " bytes: ", reason);
  }
  return {fd, size, nonce};
}

std::optional<Segment> Segment::open(int pid, int fd, uint64_t nonce) {
  const std::string path = cat("/proc/", pid, "/fd/", fd);
  // The name is checked first, since opening some other process's device or pipe could disturb it.
  std::error_code error;
  const std::string name = std::filesystem::read_symlink(path, error);
  const bool is_another = error ? error == std::errc::no_such_file_or_directory
                                : name.find(memfd_name(nonce)) == std::string::npos;
  if (is_another) return std::nullopt;
  const int opened = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  struct stat status{};
  if (opened < 0 || fstat(opened, &status) != 0) {
    throw Error("cannot open a peer's heap at ", path, ": ", last_error(),
                ". Give processes that may not share memory different values of JAXCOLL_HOST");
  }
  return Segment(opened, status.st_size, nonce);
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
