// Matmul + reduce-scatter: a GEMM for each destination, whose chunk travels during the next GEMM.
//
// The GEMM sees no scales. Our kernels apply them, so any block shape and any alignment will do.
#include <algorithm>

#include "cuda/plan.h"
#include "protocol/error.h"

namespace jaxcoll::gpu {
namespace {

constexpr size_t kPadding = 16;  // in elements; what fp8 GEMMs ask of N and K
constexpr size_t kWorkspaceAlignment = 256;
// Each of these blocks takes a multiprocessor from the GEMM.
constexpr int kShiftBlocks = 16;

void expect(bool condition) {
  if (!condition) throw Error("the custom call is malformed: its workspace does not fit");
}

// `packed` gives the type that the GEMM takes, and is empty if the operand will do as it is.
Pack describe(const ScaledArray& operand, size_t k_dim, size_t parts, size_t run, size_t padding,
              const Array& packed) {
  const Array& values = operand.values;
  expect(values.dims.size() <= kMaxDims);
  Pack step{};
  step.values = values.data;
  step.type = values.type;
  step.scale = operand.scale.as<float>();
  step.k = operand.axis(k_dim);
  size_t rows = 1;
  for (size_t d = 0; d < values.dims.size(); ++d) {
    if (d == k_dim) continue;
    step.dims[step.dim_count++] = operand.axis(d);
    rows *= values.dims[d];
  }
  step.row_stride = k_dim == 0 ? 1 : step.k.size;
  step.k_stride = k_dim == 0 ? rows : 1;
  step.parts = parts;
  step.rows = rows / parts;
  step.run = parts == 1 ? rows : run;
  step.padded_rows = round_up(step.rows, padding);
  step.padded_k = round_up(std::max<size_t>(step.k.size, 1), kPadding);
  step.packed = packed.bytes() > 0 ? packed.data : nullptr;
  step.packed_type = packed.type;

  if (step.packed != nullptr) {
    expect(packed.elements() == parts * step.padded_rows * step.padded_k);
    expect(packed.element_bytes > 1 || packed.type == values.type);
    expect(!step.scales_values() || packed.type == DType::kF32);
  } else {
    expect(packed.type == values.type && k_dim != 0 && !step.scales_values());
    expect(step.run == step.rows && step.padded_rows == step.rows && step.padded_k == step.k.size);
  }
  return step;
}

const std::byte* matrix(const Pack& step, int rank) {
  const size_t part = step.parts == 1 ? 0 : rank;
  return (step.packed != nullptr ? step.packed : step.values) +
         part * step.padded_rows * step.padded_k * size_of(step.packed_type);
}

const float* factors(const Pack& step, int rank) {
  return step.factors + (step.parts == 1 ? 0 : rank * step.padded_rows);
}

void launch_pack(Queue& queue, const Call& call, const Pack& step) {
  const size_t row_bytes =
      step.packed != nullptr ? step.padded_k * size_of(step.packed_type) : sizeof(float);
  queue.launch(step, blocks_for(step.parts * step.padded_rows * row_bytes, call));
}

}  // namespace

void plan_op(const Planner& planner, const MatmulReduceScatter& request) {
  Queue& queue = planner.queue;
  const Call& call = planner.call;
  const std::span<const Array> workspace = planner.workspace;
  const Matmul& matmul = request.matmul;
  if (matmul.out.elements() == 0) return;
  const auto ranks = static_cast<size_t>(call.ranks);
  const size_t last = matmul.out.dims.size() - 1;
  const bool cuts_columns = matmul.dimension == last;
  const auto columns = static_cast<size_t>(matmul.out.dims[last]);
  Pack a = describe(matmul.a, last, cuts_columns ? 1 : ranks,
                    matmul.out.elements(matmul.dimension, last), 1, workspace[0]);
  Pack b = describe(matmul.b, matmul.transpose_b ? 1 : 0, cuts_columns ? ranks : 1, columns,
                    kPadding, workspace[1]);

  // Our chunk for each rank, then the other ranks' chunks for us, then the factors.
  const size_t chunk_size = a.rows * b.padded_rows;
  auto* const chunks = workspace[2].as<float>();
  expect(workspace[2].bytes() / sizeof(float) ==
         (2 * ranks - 1) * chunk_size + a.parts * a.padded_rows + b.parts * b.padded_rows);
  float* const received = chunks + ranks * chunk_size;
  a.factors = received + (ranks - 1) * chunk_size;
  b.factors = a.factors + a.parts * a.padded_rows;
  launch_pack(queue, call, a);
  launch_pack(queue, call, b);

  // cuBLASLt wants its workspace aligned further than XLA promises.
  const size_t slack = std::min(kWorkspaceAlignment, workspace[3].bytes());
  std::byte* const scratch =
      workspace[3].data +
      std::min(slack, -reinterpret_cast<uintptr_t>(workspace[3].data) % kWorkspaceAlignment);
  const GemmShape shape{a.rows,        b.padded_rows, a.padded_k,
                        a.packed_type, b.packed_type, workspace[3].bytes() - slack};
  const auto multiply_for = [&](int rank) {
    float* c = chunks + rank * chunk_size;
    queue.multiply({shape, matrix(a, rank), matrix(b, rank), c, scratch});
    return Chunk{c, factors(a, rank), factors(b, rank), a.rows, b.padded_rows};
  };
  const Tiling tiling(chunk_size * sizeof(float), call, kShiftBlocks);
  for (int distance = 1; distance < call.ranks; ++distance) {
    const int to = (call.rank + distance) % call.ranks;
    const int from = (call.rank + call.ranks - distance) % call.ranks;
    float* place = received + (from - (from > call.rank ? 1 : 0)) * chunk_size;
    queue.launch_aside(Shift{tiling.tile, multiply_for(to), to, from, place, request.num_rows},
                       tiling.blocks);
  }
  const Chunk own = multiply_for(call.rank);
  queue.join();

  const float* bias = matmul.bias;
  if (bias != nullptr && cuts_columns) bias += call.rank * columns;
  queue.launch(
      Conclude{own, received, columns, static_cast<float>(request.average ? ranks : 1), bias,
               matmul.result_scale, request.num_rows, static_cast<size_t>(matmul.a.values.dims[0]),
               request.partial, matmul.out.data, matmul.out.type},
      blocks_for(chunk_size * sizeof(float), call));
}

}  // namespace jaxcoll::gpu
