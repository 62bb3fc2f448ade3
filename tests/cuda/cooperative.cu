// Runs all ranks in one cooperative launch, which keeps their blocks resident together even under
// compute-sanitizer. A barrier among a rank's blocks stands for the end of a kernel.
#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/device/run.h"
#include "executor.h"
#include "plain_gemm.h"

namespace jaxcoll::gpu::test {
namespace {

constexpr int kLanes = 128;
constexpr int kBlocks = 4;  // for each rank

struct Action {
  Call call;
  Step step;
  int blocks;  // 0: the product instead
  Product product;
};

struct Script {
  const Action* actions;
  size_t count;
  unsigned arrivals;  // Added to by each of the rank's blocks. Orders one action before the next
};

template <size_t kIndex = 0>
__device__ void run_step(const Block& team, const Action& action) {
  if constexpr (kIndex < std::variant_size_v<Step>) {
    if (const auto* step = std::get_if<kIndex>(&action.step)) run(team, action.call, *step);
    run_step<kIndex + 1>(team, action);
  }
}

__global__ void __launch_bounds__(kLanes) play(Script* scripts) {
  Script& script = scripts[blockIdx.x / kBlocks];
  const int block = static_cast<int>(blockIdx.x % kBlocks);
  for (size_t i = 0; i < script.count; ++i) {
    const Action& action = script.actions[i];
    if (action.blocks == 0) {
      plain_gemm(action.product, block * kLanes + threadIdx.x, kBlocks * kLanes);
    } else if (block < action.blocks) {
      run_step(Block(block, action.blocks), action);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      const Atomic<unsigned> arrivals(script.arrivals);
      arrivals.fetch_add(1);
      while (arrivals.load() < (i + 1) * kBlocks) relax();
    }
    __syncthreads();
  }
}

struct Recorder : RankQueue {
  void launch(const Step& step, int blocks) override {
    actions.push_back({call, step, std::min(blocks, int{kBlocks}), {}});
  }
  void multiply(const Product& product) override { actions.push_back({call, {}, 0, product}); }
  void launch_aside(const Step& step, int blocks) override {
    launch(step, blocks);
    actions.back().call = call.without_results();
  }
  void join() override {}

  std::vector<Action> actions;
};

void require_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw Error("CUDA failed: ", cudaGetErrorString(status));
}

}  // namespace

std::byte* allocate_shared(size_t bytes) {
  std::byte* data = nullptr;
  require_cuda(cudaMallocManaged(&data, std::max<size_t>(bytes, 1)));
  std::memset(data, 0, bytes);
  return data;
}

void free_shared(std::byte* data) { cudaFree(data); }

void execute(int ranks, const std::function<void(RankQueue&, int)>& program) {
  auto* scripts = reinterpret_cast<Script*>(allocate_shared(ranks * sizeof(Script)));
  std::vector<std::byte*> lists;
  for (int rank = 0; rank < ranks; ++rank) {
    Recorder queue;
    program(queue, rank);
    lists.push_back(allocate_shared(queue.actions.size() * sizeof(Action)));
    auto* actions = reinterpret_cast<Action*>(lists.back());
    std::uninitialized_copy(queue.actions.begin(), queue.actions.end(), actions);
    scripts[rank] = {actions, queue.actions.size(), 0};
  }
  void* arguments[] = {&scripts};
  require_cuda(cudaLaunchCooperativeKernel(play, dim3(ranks * kBlocks), dim3(kLanes), arguments));
  require_cuda(cudaDeviceSynchronize());
  for (std::byte* list : lists) free_shared(list);
  free_shared(reinterpret_cast<std::byte*>(scripts));
}

}  // namespace jaxcoll::gpu::test
