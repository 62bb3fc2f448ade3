#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "cuda/device/run.h"
#include "executor.h"
#include "plain_gemm.h"

namespace jaxcoll::gpu::test {
namespace {

// Fewer lanes than some groups have ranks, and no power of two.
constexpr int kLanes = 3;
constexpr int kMostBlocks = 2;
constexpr std::align_val_t kAlignment{256};

// std::barrier goes through words that all barriers share. That would order the ranks with each
// other in ThreadSanitizer's eyes, and hide a missing release.
struct Meeting {
  Meeting() { pthread_barrier_init(&barrier, nullptr, kLanes); }
  ~Meeting() { pthread_barrier_destroy(&barrier); }

  pthread_barrier_t barrier{};
  bool votes[kLanes] = {};
};

struct ThreadTeam {
  int lane;
  int lanes;
  int block;
  int blocks;
  Meeting& meeting;

  void sync() const { pthread_barrier_wait(&meeting.barrier); }

  bool all(bool holds) const {
    meeting.votes[lane] = holds;
    sync();
    const bool result = std::ranges::count(meeting.votes, true) == lanes;
    sync();
    return result;
  }
};

struct ThreadQueue : RankQueue {
  void launch(const Step& step, int blocks) override { run_on_threads(call, step, blocks); }
  void multiply(const Product& product) override { plain_gemm(product, 0, 1); }

  void launch_aside(const Step& step, int blocks) override {
    aside = std::jthread(
        [earlier = std::move(aside), call = call.without_results(), step, blocks]() mutable {
          if (earlier.joinable()) earlier.join();
          run_on_threads(call, step, blocks);
        });
  }

  void join() override { aside = {}; }

  std::jthread aside;
};

}  // namespace

void run_on_threads(const Call& call, const Step& step, int blocks) {
  blocks = std::min(blocks, kMostBlocks);
  std::vector<Meeting> meetings(blocks);
  std::vector<std::jthread> threads;
  threads.reserve(meetings.size() * kLanes);
  for (int i = 0; i < blocks * kLanes; ++i) {
    threads.emplace_back([&, i] {
      const ThreadTeam team{i % kLanes, kLanes, i / kLanes, blocks, meetings[i / kLanes]};
      std::visit([&](const auto& kind) { run(team, call, kind); }, step);
    });
  }
}

std::byte* allocate_shared(size_t bytes) {
  auto* data = static_cast<std::byte*>(operator new(bytes, kAlignment));
  std::fill_n(data, bytes, std::byte{0});
  return data;
}

void free_shared(std::byte* data) { operator delete(data, kAlignment); }

void execute(int ranks, const std::function<void(RankQueue&, int)>& program) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&program, rank] {
      ThreadQueue queue;
      program(queue, rank);
    });
  }
}

}  // namespace jaxcoll::gpu::test
