#include "handlers/decode_matmul.h"

#include <algorithm>
#include <optional>

#include "kernels/gemm/gemm.h"
#include "kernels/quantize/quantize.h"
#include "kernels/reduce/reduce.h"

namespace jaxcoll {
namespace {

// What any version of the matmul's target says, before it is checked.
struct MatmulCall {
  Matmul matmul{};
  std::optional<Array> bias;
  std::optional<Array> result_scale;
  std::optional<Array> num_rows;
  bool average = false;
  std::optional<Array> gathered;
};

bool is_given(const Array& array) { return array.element_bytes > 0; }

// `use` is kForA or kForB.
void check_operand(const ScaledArray& operand, Use use) {
  const auto dims = operand.values.dims;
  const Array& scale = operand.scale;
  const bool is_packed = operand.format != DType::kOpaque;
  expect(dims.size() >= 2 && serves(operand.type(), use), "not a matmul operand");
  expect(!is_packed || (format_of(operand.format).bits == 4 && operand.values.type == DType::kU8),
         "a weight with a format is not 4-bit codes in uint8");
  expect(!operand.is_odd || (is_packed && dims.back() > 0), "only packed rows can have odd codes");
  expect(!is_packed || dims.back() >> 61 == 0, "sizes overflow");
  expect(operand.quantize_block >= 0, "quantize_block is negative");
  expect(operand.quantize_to == DType::kOpaque ||
             (!is_given(scale) && !is_given(operand.tensor_scale) &&
              can_quantize(operand.type(), operand.quantize_to)),
         "an operand cannot be quantized");
  if (const Array& tensor_scale = operand.tensor_scale; is_given(tensor_scale)) {
    const auto count = static_cast<int64_t>(tensor_scale.elements());
    expect(
        tensor_scale.type == DType::kF32 && (count == 1 || (dims.size() == 3 && count == dims[0])),
        "a tensor scale is not one float32 for each weight");
  }
  if (const Array& zero_point = operand.zero_point; is_given(zero_point)) {
    expect(format_of(operand.type()).is_integer(), "only integer weights can have zero points");
    expect(zero_point.type == DType::kS8 && is_given(scale) &&
               std::ranges::equal(zero_point.dims, scale.dims),
           "the zero points are not int8 in the shape of the scale");
  }
  if (!is_given(scale)) return;
  expect((use == kForB ? serves(scale.type, kForScales) : scale.type == DType::kF32) &&
             scale.dims.size() == dims.size() && operand.blocks.size() == dims.size(),
         "a scale has the wrong type");
  for (size_t d = 0; d < dims.size(); ++d) {
    const int64_t size = operand.size(d);
    const int64_t block = operand.blocks[d];
    const int64_t count = scale.dims[d];
    expect(size == 0 || (count > 0 && (block > 0 ? (size - 1) / block < count : size % count == 0)),
           "a scale does not cover its operand");
  }
}

Matmul checked(const MatmulCall& call) {
  Matmul matmul = call.matmul;
  check_operand(matmul.a, kForA);
  check_operand(matmul.b, kForB);
  const size_t rank = matmul.a.values.dims.size();
  expect(matmul.b.values.dims.size() == (is_given(matmul.b_index) ? 3 : 2) &&
             matmul.out.dims.size() == rank && matmul.dimension < rank &&
             can_finish(matmul.out.type),
         "the operands do not form a matmul");
  if (call.bias) matmul.bias = typed<float>(*call.bias, DType::kF32, matmul.n());
  if (call.result_scale) matmul.result_scale = typed<float>(*call.result_scale, DType::kF32, 1);
  return matmul;
}

// Checks that `a` times the weight has the dimensions `product`.
void expect_product(const Matmul& matmul, std::vector<int64_t> a,
                    std::span<const int64_t> product) {
  expect(a.back() == static_cast<int64_t>(matmul.b_size(true)), "the operands differ in K");
  a.back() = static_cast<int64_t>(matmul.n());
  expect(std::ranges::equal(a, product), "the result does not fit");
}

std::vector<int64_t> times_ranks(const Array& array, size_t dimension, size_t ranks) {
  std::vector<int64_t> dims(array.dims.begin(), array.dims.end());
  dims[dimension] *= static_cast<int64_t>(ranks);
  return dims;
}

// How an array with `dims`, which does not exist yet, will be cut.
Pieces cut_planned(const Matmul& matmul, std::span<const int64_t> dims, size_t element_bytes,
                   size_t ranks) {
  size_t bytes = element_bytes;
  for (const int64_t size : dims) {
    expect(!__builtin_mul_overflow(bytes, size, &bytes) && bytes >> 62 == 0, "sizes overflow");
  }
  return cut({nullptr, DType::kOpaque, "", element_bytes, dims},
             static_cast<int64_t>(matmul.dimension), ranks);
}

Request as_reduce_scatter(const MatmulCall& call, size_t ranks) {
  const Matmul matmul = checked(call);
  const std::vector<int64_t> product = times_ranks(matmul.out, matmul.dimension, ranks);
  expect_product(matmul, times_ranks(matmul.a.values, 0, 1), product);
  return MatmulReduceScatter{matmul, cut_planned(matmul, product, sizeof(float), ranks),
                             call.average, call.num_rows ? ints(*call.num_rows) : nullptr};
}

Request as_all_reduce(const MatmulCall& call) {
  const Matmul matmul = checked(call);
  expect_product(matmul, times_ranks(matmul.a.values, 0, 1), matmul.out.dims);
  return MatmulAllReduce{matmul, call.average, call.num_rows ? ints(*call.num_rows) : nullptr};
}

Request as_all_gather(const MatmulCall& call, size_t ranks) {
  const Matmul matmul = checked(call);
  const Array& a = matmul.a.values;
  const std::vector<int64_t> whole = times_ranks(a, matmul.dimension, ranks);
  expect_product(matmul, whole, matmul.out.dims);
  expect(!call.num_rows && !(call.gathered && matmul.a.quantize_to != DType::kOpaque),
         "an all-gather cannot do this");
  Pieces gathered = cut_planned(matmul, whole, a.element_bytes, ranks);
  if (call.gathered) gathered.base = typed<std::byte>(*call.gathered, a.type, a.elements() * ranks);
  return AllGatherMatmul{matmul, gathered};
}

DType type_named(std::string_view name) {
  if (name.empty()) return DType::kOpaque;
  if (name == "float32") return DType::kF32;  // nearly every call has this one, or none
  const DType type = type_of_format(name);
  expect(type != DType::kOpaque, "no such type");
  return type;
}

// Hands out the operands that a list of names says are present.
class ListedOperands {
 public:
  ListedOperands(Reader& in, std::string_view names) : in_(in), names_(names) {}

  std::optional<Array> operator()(std::string_view name) {
    if (!names_.starts_with(name)) return std::nullopt;
    if (names_.size() > name.size() && names_[name.size()] != ' ') return std::nullopt;
    names_.remove_prefix(std::min(names_.size(), name.size() + 1));
    return in_.argument();
  }

  void expect_end() const { expect(names_.empty(), "an operand is unknown, or out of order"); }

 private:
  Reader& in_;
  std::string_view names_;
};

// Version 1 of the target has only a list of integers.
MatmulCall read_v1_matmul(Reader& in) {
  MatmulCall call;
  for (ScaledArray* operand : {&call.matmul.a, &call.matmul.b}) {
    operand->values = in.argument();
    if (!in.flag()) continue;
    operand->scale = in.argument();
    operand->blocks = in.params(operand->values.dims.size());
  }
  call.matmul.transpose_b = in.flag();
  if (in.flag()) call.bias = in.argument();
  if (in.flag()) call.result_scale = in.argument();
  call.matmul.dimension = in.param();
  call.matmul.out = in.result();
  return call;
}

}  // namespace

// docs/design/compiler.md lists the operands and attributes.
Request read_matmul(Reader& in) {
  const Frame& named = in.frame();
  ListedOperands next_if(in, named.text("operands", "a b"));
  MatmulCall call;
  Matmul& matmul = call.matmul;
  matmul.a = {next_if("a").value_or(Array{}), next_if("a_scale").value_or(Array{}),
              named.integers("a_blocks"), type_named(named.text("quantize_a"))};
  matmul.b = {next_if("b").value_or(Array{}), next_if("b_scale").value_or(Array{}),
              named.integers("b_blocks"), type_named(named.text("quantize_b"))};
  call.bias = next_if("bias");
  call.result_scale = next_if("result_scale");
  call.num_rows = next_if("num_rows");
  if (const std::optional<Array> index = next_if("b_index")) {
    const auto dims = matmul.b.values.dims;
    expect((index->type == DType::kS32 || index->type == DType::kS64) && index->elements() == 1 &&
               dims.size() == 3 && dims[0] > 0,
           "b is not a stack with an index");
    matmul.b_index = *index;
  }
  matmul.b.zero_point = next_if("b_zero_point").value_or(Array{});
  matmul.b.tensor_scale = next_if("b_tensor_scale").value_or(Array{});
  next_if.expect_end();
  matmul.b.format = type_named(named.text("b_format"));
  matmul.b.is_odd = named.integer("b_odd") != 0;
  matmul.a.quantize_block = matmul.b.quantize_block = named.integer("quantize_block");
  matmul.transpose_b = named.integer("transpose_b") != 0;
  matmul.dimension = named.integer("dimension");
  matmul.out = in.result();
  matmul.partial_type = type_named(named.text("partial_dtype", "float32"));
  expect(matmul.partial_type == DType::kF32 || matmul.partial_type == DType::kBF16,
         "partial sums cannot travel in this type");
  call.average = named.integer("average") != 0;
  if (named.integer("return_gathered") != 0) call.gathered = in.result();

  const std::string_view collective = named.text("collective");
  if (collective == "all_gather") return as_all_gather(call, in.ranks);
  if (collective == "reduce_scatter") return as_reduce_scatter(call, in.ranks);
  expect(collective == "all_reduce" || (collective == "none" && in.ranks == 1),
         "no such collective");
  return as_all_reduce(call);
}

Request read_v1_matmul_reduce_scatter(Reader& in) {
  MatmulCall call = read_v1_matmul(in);
  call.average = in.flag();
  if (in.flag()) call.num_rows = in.argument();
  return as_reduce_scatter(call, in.ranks);
}

Request read_v1_all_gather_matmul(Reader& in) {
  MatmulCall call = read_v1_matmul(in);
  if (in.flag()) call.gathered = in.result();
  return as_all_gather(call, in.ranks);
}

Request read_ragged_dot(Reader& in) {
  const Frame& named = in.frame();
  const auto operand = [&](std::string_view blocks, std::string_view quantize) {
    const auto lengths = named.integers(blocks);
    return ScaledArray{in.argument(), lengths.empty() ? Array{} : in.argument(), lengths,
                       type_named(named.text(quantize)), named.integer("quantize_block")};
  };
  const ScaledArray lhs = operand("lhs_blocks", "quantize_lhs");
  ScaledArray rhs = operand("rhs_blocks", "quantize_rhs");
  const Array sizes = in.argument();
  ListedOperands next_if(in, named.text("operands"));
  rhs.zero_point = next_if("rhs_zero_point").value_or(Array{});
  rhs.tensor_scale = next_if("rhs_tensor_scale").value_or(Array{});
  next_if.expect_end();
  rhs.format = type_named(named.text("rhs_format"));
  rhs.is_odd = named.integer("rhs_odd") != 0;
  check_operand(lhs, kForA);
  check_operand(rhs, kForB);
  std::vector<int64_t> rhs_sizes(rhs.values.dims.begin(), rhs.values.dims.end());
  rhs_sizes.back() = rhs.size(rhs_sizes.size() - 1);
  const RaggedDot dot{lhs,
                      rhs,
                      {ints(sizes, sizes.elements()), sizes.elements()},
                      named.integer("transpose_rhs") != 0,
                      named.integer("contracts_rows") != 0,
                      in.result()};
  const int64_t m = lhs.values.dims[0];
  const int64_t k = lhs.values.dims[1];
  const int64_t n = dot.out.dims.empty() ? 0 : dot.out.dims.back();
  const int64_t groups = std::ssize(dot.group_sizes);
  const std::vector rows{m, n};
  const std::vector stack{groups, dot.transpose_rhs ? n : k, dot.transpose_rhs ? k : n};
  const bool quantizes = lhs.quantize_to != DType::kOpaque || rhs.quantize_to != DType::kOpaque;
  expect(lhs.values.dims.size() == 2 && can_finish(dot.out.type) &&
             std::ranges::equal(rhs_sizes, dot.contracts_rows ? rows : stack) &&
             std::ranges::equal(dot.out.dims, dot.contracts_rows ? stack : rows) &&
             !(dot.contracts_rows && (dot.transpose_rhs || quantizes)),
         "the operands do not form a grouped matmul");
  return dot;
}

}  // namespace jaxcoll
