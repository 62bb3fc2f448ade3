#include "cuda/gemms.h"

#include <algorithm>

#include "protocol/error.h"

namespace jaxcoll::gpu {
namespace {

constexpr size_t kPadding = 16;       // in elements; what fp8 GEMMs ask of N and K
constexpr size_t kRowPadding = 8;     // and what block scales ask of M
constexpr size_t kScalesAligned = 4;  // floats

bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

// `packed` gives the type that the GEMM takes, and is empty if the values will do as they are.
Pack describe(const ScaledArray& operand, size_t k_dim, size_t parts, size_t run, size_t padding,
              const Array& packed) {
  const Array& values = operand.values;
  expect_fit(values.dims.size() <= kMaxDims && operand.quantize_to == DType::kOpaque);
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
    expect_fit(packed.elements() == parts * step.padded_rows * step.padded_k);
    expect_fit(packed.element_bytes > 1 || packed.type == values.type);
  } else {
    expect_fit(packed.type == values.type && (k_dim != 0 || packed.element_bytes > 1));
    expect_fit(step.run == step.rows && step.padded_rows == step.rows);
    expect_fit(step.padded_k == step.k.size && is_aligned(step.values));
  }
  return step;
}

bool is_constant(const ScaleAxis& axis) { return axis.block >= axis.size; }
bool has_whole_blocks(const ScaleAxis& axis) {
  return is_constant(axis) || axis.block % kScaleBlock == 0;
}

void lay_out_scales(Pack& step, Scaling scaling, bool is_pipelined) {
  step.scaling = scaling;
  const bool is_shared = !is_pipelined || scaling == Scaling::kAfter || scaling == Scaling::kTensor;
  step.gemm_rows = (is_shared ? step.parts : 1) * step.padded_rows;
  switch (scaling) {
    case Scaling::kAfter:
      expect_fit(!step.scales_values() ||
                 (step.packed != nullptr && step.packed_type == DType::kF32));
      step.scale_step = step.gemm_rows;
      break;
    case Scaling::kTensor:
      expect_fit(is_constant(step.k) &&
                 std::all_of(step.dims, step.dims + step.dim_count, is_constant));
      step.scale_step = kScalesAligned;
      break;
    case Scaling::kOuter:
      expect_fit(is_constant(step.k));
      step.scale_step = round_up(step.gemm_rows, kScalesAligned);
      break;
    case Scaling::kVector128:
      expect_fit(has_whole_blocks(step.k));
      step.scale_step = step.gemm_rows * step.k_blocks();
      break;
    case Scaling::kBlock128:
      expect_fit(has_whole_blocks(step.k));
      step.scale_step = divide_up(step.gemm_rows, kScaleBlock) * round_up(step.k_blocks(), 4);
      break;
  }
}

// Whether the caller's scales already lie as ops/pack.h would write them.
bool has_scales_in_place(const Pack& step) {
  if (step.scale == nullptr || !is_aligned(step.scale) || step.k.size == 0) return false;
  if (step.scaling == Scaling::kTensor) return true;
  if (step.run != step.rows || step.padded_rows != step.rows) return false;
  if (step.scaling == Scaling::kBlock128) {
    const ScaleAxis& rows = step.dims[0];
    return step.k.block == kScaleBlock && step.k.stride == 1 && rows.block == kScaleBlock &&
           rows.stride == round_up(step.k_blocks(), 4);
  }
  size_t stride = 1;
  for (int d = step.dim_count - 1; d >= 0; --d) {
    const ScaleAxis& axis = step.dims[d];
    if (axis.size > 1 && (axis.block != 1 || axis.stride != stride)) return false;
    stride *= axis.size;
  }
  return step.scaling != Scaling::kVector128 && step.scale_step == step.gemm_rows;
}

// Without scales, the GEMM's modes for vectors and blocks still need an array of ones.
bool needs_scales(const Pack& step) {
  if (step.scaling != Scaling::kAfter && step.scaling != Scaling::kTensor) return true;
  return step.scale != nullptr && !step.scales_values();
}

size_t room_for_scales(const Pack& step) { return needs_scales(step) ? step.scale_count() : 0; }

const std::byte* matrix(const Pack& step, size_t part) {
  const size_t row = part * step.padded_rows;
  if (step.packed != nullptr) return step.packed + row * step.padded_k * size_of(step.packed_type);
  return step.values + row * step.row_stride * size_of(step.type);
}

const float* scales_for_gemm(const Pack& step, const float* scales, size_t part) {
  if (scales == nullptr || step.scaling == Scaling::kAfter) return nullptr;
  return scales + part * step.padded_rows / step.gemm_rows * step.scale_step;
}

}  // namespace

void expect_fit(bool condition) {
  if (!condition) throw Error("the custom call is malformed: its workspace does not fit");
}

Gemms::Gemms(const Planner& planner, const Matmul& matmul, const ScaledArray& a, const Cut& cut)
    : planner_(planner),
      matmul_(matmul),
      cut_(cut),
      a_(describe_a(a)),
      b_(describe(matmul.b, matmul.transpose_b ? 1 : 0, cut.column_parts,
                  matmul.n() / cut.column_parts, kPadding, planner.workspace[1])) {
  const GemmOptions& options = planner.gemm;
  const bool has_blocks = options.scaling == Scaling::kVector128 && has_whole_blocks(b_.dims[0]) &&
                          (b_.parts == 1 || b_.rows % kScaleBlock == 0);
  lay_out_scales(b_, has_blocks ? Scaling::kBlock128 : options.scaling, cut.is_pipelined);

  const size_t stride = b_.parts * b_.padded_rows;
  const size_t product_bytes =
      options.is_direct ? 0 : a_.parts * a_.padded_rows * stride * size_of(options.product_type);
  const Array& arena = planner.workspace[2];
  expect_fit(product_bytes + (room_for_scales(b_) + room_for_scales(a_)) * sizeof(float) <=
             arena.bytes());
  auto* const b_room = reinterpret_cast<float*>(arena.data + product_bytes);
  a_room_ = b_room + room_for_scales(b_);
  b_scales_ = pack(b_, b_room);

  const bool scales_after = options.scaling == Scaling::kAfter;
  if (options.is_direct) {
    expect_fit(a_.padded_rows == a_.rows && b_.padded_rows == b_.rows && !matmul.bias &&
               !matmul.result_scale && !(scales_after && (needs_scales(a_) || needs_scales(b_))));
  }
  partials_.first = {arena.data, options.product_type, nullptr, scales_after ? b_scales_ : nullptr,
                     a_.rows,    b_.padded_rows,       stride};
  partials_.wire = DType::kF32;
  partials_.row_step = a_.parts > 1 ? a_.padded_rows : 0;
  partials_.column_step = b_.parts > 1 ? b_.padded_rows : 0;
}

Pack Gemms::describe_a(const ScaledArray& a) const {
  const Scaling scaling = planner_.gemm.scaling;
  Pack step = describe(a, a.values.dims.size() - 1, cut_.row_parts, cut_.run,
                       scaling == Scaling::kVector128 ? kRowPadding : 1, planner_.workspace[0]);
  lay_out_scales(step, scaling, cut_.is_pipelined);
  return step;
}

const float* Gemms::pack(Pack& step, float* room) const {
  const bool is_in_place = has_scales_in_place(step);
  step.scales = needs_scales(step) && !is_in_place ? room : nullptr;
  size_t bytes = step.scales != nullptr ? step.scale_count() * sizeof(float) * 4 : 0;
  if (step.packed != nullptr) {
    bytes += step.parts * step.padded_rows * step.padded_k * size_of(step.packed_type);
  }
  if (bytes > 0) planner_.launch(step, blocks_for(bytes, planner_.call));
  return needs_scales(step) && is_in_place ? step.scale : step.scales;
}

void Gemms::take(const ScaledArray& a) {
  a_ = describe_a(a);
  a_scales_ = pack(a_, a_room_);
  if (a_.scaling == Scaling::kAfter) partials_.first.row_factors = a_scales_;
}

void Gemms::multiply(int chunk, int busy_blocks, std::byte* out) const {
  const size_t a_part = cut_.is_pipelined && a_.parts > 1 ? chunk : 0;
  const size_t b_part = cut_.is_pipelined && b_.parts > 1 ? chunk : 0;
  const bool is_b_k_by_n = b_.packed == nullptr && !matmul_.transpose_b;
  const GemmShape shape{(cut_.is_pipelined ? 1 : a_.parts) * a_.padded_rows,
                        (cut_.is_pipelined ? 1 : b_.parts) * b_.padded_rows,
                        a_.padded_k,
                        a_.packed_type,
                        b_.packed_type,
                        out != nullptr ? matmul_.out.type : partials_.first.type,
                        is_b_k_by_n,
                        is_b_k_by_n ? b_.k_stride : b_.padded_k,
                        partials_.first.stride,
                        a_.scaling,
                        b_.scaling,
                        busy_blocks};
  std::byte* c = out != nullptr ? out : partials_.of(cut_.is_pipelined ? chunk : 0).values;
  planner_.queue.multiply({shape, matrix(a_, a_part), matrix(b_, b_part), c,
                           scales_for_gemm(a_, a_scales_, a_part),
                           scales_for_gemm(b_, b_scales_, b_part)});
}

}  // namespace jaxcoll::gpu
