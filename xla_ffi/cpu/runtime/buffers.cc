#include "cpu/runtime/buffers.h"

#include <cstring>
#include <deque>

#include "cpu/runtime/cgroups.h"
#include "cpu/runtime/device_state.h"
#include "cpu/runtime/far_buffers.h"
#include "cpu/runtime/world.h"
#include "protocol/error.h"

namespace jaxcoll {
namespace {

// A block is this header, the data, and then the signal counters, which get memory only when used.
struct alignas(256) BlockHeader {
  std::atomic<int> holders;  // processes that have not freed the buffer; each takes itself off
  size_t bytes;              // of the whole block
};

size_t signals_offset(size_t bytes) { return sizeof(BlockHeader) + (bytes + 63) / 64 * 64; }

BlockHeader& header_at(const Process& process, uint64_t offset) {
  return *process.segment.at<BlockHeader>(offset);
}

// The blocks that this process has freed, and that others may still hold.
class Blocks {
 public:
  static Blocks& get() {
    static auto* const instance = new Blocks;
    return *instance;
  }

  void add(uint64_t offset) {
    const Block block{offset, header_at(World::get().self(), offset).bytes};
    const std::scoped_lock lock(mutex_);
    if (!release_if_unheld(block)) blocks_.push_back(block);
  }

  // Looks at some in turn: more, where the caller has many pages to commit anyway.
  void release_unheld(size_t wanted_bytes = 0) {
    const std::scoped_lock lock(mutex_);
    for (size_t left = std::min(blocks_.size(), 64 + wanted_bytes / 4096); left > 0; --left) {
      if (!release_if_unheld(blocks_.front())) blocks_.push_back(blocks_.front());
      blocks_.pop_front();
    }
  }

 private:
  static bool release_if_unheld(Block block) {
    World& world = World::get();
    if (header_at(world.self(), block.offset).holders != 0) return false;
    world.heap().release(block);
    return true;
  }

  std::mutex mutex_;
  std::deque<Block> blocks_;
};

}  // namespace

class Lease {
 public:
  Lease(size_t bytes, const std::vector<int>& mesh, const std::map<int, uint64_t>& offsets) {
    for (int position = 0; position < std::ssize(mesh); ++position) {
      const auto offset = offsets.find(mesh[position]);
      if (Network::find(mesh[position]) != nullptr) windows[mesh[position]].position = position;
      if (offset == offsets.end()) continue;
      const Process& owner = World::get().find(offset->first)->process;
      if (&owner == &World::get().self()) own_.push_back(offset->second);
      headers_.push_back(&header_at(owner, offset->second));
      windows[offset->first] = {
          owner.segment.at(offset->second + sizeof(BlockHeader)),
          owner.segment.at<std::atomic<int64_t>>(offset->second + signals_offset(bytes)), position};
    }
  }

  ~Lease() {
    for (BlockHeader* header : headers_) --header->holders;
    for (const uint64_t offset : own_) Blocks::get().add(offset);
    Blocks::get().release_unheld();
  }

  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  std::map<int, Window> windows;  // by device id

 private:
  std::vector<BlockHeader*> headers_;
  std::vector<uint64_t> own_;  // the offsets of this process's blocks
};

void fetch_add(std::byte* element, const std::byte* addend, std::byte* old, size_t bytes) {
  with_unsigned(bytes, [&]<typename T>(T) {
    const T value = *reinterpret_cast<const T*>(addend);
    *reinterpret_cast<T*>(old) = std::atomic_ref(*reinterpret_cast<T*>(element)).fetch_add(value);
  });
}

const Window* Buffer::window(int device) const {
  const auto found = lease_->windows.find(device);
  return found == lease_->windows.end() ? nullptr : &found->second;
}

void Buffer::advance(uint64_t launch, const Access& access) {
  const std::scoped_lock lock(mutex_);
  require(last_.advance(launch, access));
}

std::shared_ptr<Buffer> BufferTable::find(int32_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = buffers_.find(id);
  if (found == buffers_.end()) throw Error(explain({Fault::kFreed}));
  return found->second;
}

void BufferTable::insert(int32_t id, std::shared_ptr<Buffer> buffer) {
  const std::scoped_lock lock(mutex_);
  buffers_[id] = std::move(buffer);
}

void BufferTable::erase(int32_t id) {
  const std::scoped_lock lock(mutex_);
  buffers_.erase(id);
}

std::vector<uint64_t> allocate_blocks(size_t count, size_t bytes, size_t mesh_size, int processes) {
  World& world = World::get();
  Blocks::get().release_unheld(bytes);
  size_t total = 0;
  if (__builtin_mul_overflow(bytes, mesh_size, &total)) throw Error("out of memory");
  require_memory(bytes * count);
  const size_t signal_bytes = mesh_size * kChannels * sizeof(int64_t);
  std::vector<uint64_t> offsets;
  try {
    while (offsets.size() < count) {
      const size_t used = signals_offset(bytes);
      const Block block = world.heap().allocate(used + signal_bytes, used);
      header_at(world.self(), block.offset).holders = processes;
      header_at(world.self(), block.offset).bytes = block.bytes;
      offsets.push_back(block.offset);
    }
  } catch (const Error&) {
    discard_blocks(offsets);
    throw;
  }
  return offsets;
}

void discard_blocks(const std::vector<uint64_t>& offsets) {
  for (const uint64_t offset : offsets) {
    header_at(World::get().self(), offset).holders = 0;
    Blocks::get().add(offset);
  }
}

void register_buffer(int32_t id, size_t bytes, const std::vector<int>& mesh,
                     const std::map<int, uint64_t>& offset_by_device) {
  const auto lease = std::make_shared<const Lease>(bytes, mesh, offset_by_device);
  const auto far_lease = expose(id, std::make_shared<Buffer>(lease, bytes), mesh);
  for (const auto& entry : offset_by_device) {
    if (DeviceState* state = World::get().find(entry.first)->local) {
      state->buffers.insert(id, std::make_shared<Buffer>(lease, bytes, far_lease));
    }
  }
}

void free_buffer(int32_t id, const std::vector<int>& local_devices) {
  for (const int device : local_devices) World::get().find(device)->local->buffers.erase(id);
}

void read_buffer(int32_t id, int device, std::byte* to, size_t bytes) {
  const auto buffer = World::get().find(device)->local->buffers.find(id);
  if (bytes != buffer->bytes) throw Error("the buffer has ", buffer->bytes, " bytes, not ", bytes);
  if (bytes > 0) std::memcpy(to, buffer->window(device)->data, bytes);
}

}  // namespace jaxcoll
