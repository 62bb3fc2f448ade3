#include "handlers/decode.h"

#include <algorithm>

#include "kernels/gemm/gemm.h"
#include "kernels/reduce/reduce.h"

namespace jaxcoll {

// Hands out a call's operands, results and parameters in order.
class Reader {
 public:
  Reader(const Frame& frame, std::span<const int64_t> params, int group_size)
      : ranks(group_size), frame_(frame), params_(params) {}

  Array argument() { return frame_.argument(arguments_++); }
  Array result() { return frame_.result(results_++); }
  int64_t param() { return params(1)[0]; }
  bool flag() { return param() != 0; }

  std::span<const int64_t> params(size_t count) {
    if (count > params_.size()) throw Error("the custom call has too few parameters");
    const auto taken = params_.first(count);
    params_ = params_.subspan(count);
    return taken;
  }

  const size_t ranks;

 private:
  const Frame& frame_;
  std::span<const int64_t> params_;
  size_t arguments_ = 0;
  size_t results_ = 0;
};

namespace {

// Tracing has checked all this, with better messages. This guards against calls made another way.
void expect(bool condition, const char* what) {
  if (!condition) throw Error("the custom call is malformed: ", what);
}

template <typename T>
T* typed(const Array& array, DType type, size_t count) {
  expect(array.type == type && array.elements() == count, "an operand has the wrong type or size");
  return array.as<T>();
}

int32_t* ints(const Array& array, size_t count = 1) {
  return typed<int32_t>(array, DType::kS32, count);
}

// A negative dimension leaves the array whole.
Pieces cut(const Array& array, int64_t dimension, size_t ranks) {
  if (dimension < 0) return Pieces::whole(array.data, array.bytes());
  expect(dimension < std::ssize(array.dims) && array.dims[dimension] % ranks == 0,
         "a dimension does not divide by the group size");
  const size_t inner = array.elements(dimension, array.dims.size()) * array.element_bytes;
  return {array.data, array.elements(0, dimension), inner / ranks, ranks};
}

Request read_exchange(Reader& in) {
  const Pieces send = cut(in.argument(), in.param(), in.ranks);
  const Pieces recv = cut(in.result(), in.param(), in.ranks);
  expect(send.piece_bytes() == recv.piece_bytes(), "the pieces differ in size");
  return Exchange{send, recv};
}

Request read_permute(Reader& in) {
  const Array x = in.argument();
  const Array out = in.result();
  const auto sources = in.params(in.ranks);
  expect(x.bytes() == out.bytes() && std::ranges::max(sources) < std::ssize(sources),
         "the result or a source does not fit");
  return Permute{x.data, out.data, x.bytes(), sources};
}

Request read_reduce(Reader& in) {
  const Array x = in.argument();
  const Array out = in.result();
  const Pieces send = cut(x, in.param(), in.ranks);
  const int64_t code = in.param();
  const bool average = code == 3 && x.type == DType::kF32;
  expect(average || (code >= 0 && code <= 2), "no such reduction");
  const ReduceOp op = code == 1 ? ReduceOp::kMax : code == 2 ? ReduceOp::kMin : ReduceOp::kSum;
  expect(can_reduce(x.type, op), "the type cannot be reduced");
  expect(send.piece_bytes() == out.bytes(), "the result does not fit");
  return Reduce{send, out.data, x.type, op, average};
}

RowSpans read_spans(Reader& in, const Array& rows, size_t count) {
  RowSpans spans{rows.data, static_cast<size_t>(rows.dims[0]), nullptr, nullptr, nullptr, 0, 1};
  spans.offsets = ints(in.argument(), count);
  spans.sizes = ints(in.argument(), count);
  if (const int64_t repeat = in.param(); repeat > 0) {
    const Array index = in.argument();
    spans.index = ints(index, index.elements());
    spans.index_size = index.elements();
    spans.repeat = repeat;
  }
  return spans;
}

Request read_move_rows(Reader& in) {
  const Array x = in.argument();
  const Array out = in.result();
  expect(!x.dims.empty() && !out.dims.empty() && x.row_bytes() == out.row_bytes(),
         "the rows differ in size");
  const size_t segments = in.param();
  const RowSpans send = read_spans(in, x, in.ranks * segments);
  const RowSpans recv = read_spans(in, out, in.ranks * segments);
  const bool keep = in.flag();
  expect(!keep || in.argument().data == out.data, "the output is not updated in place");
  return MoveRows{send, recv, segments, x.row_bytes(), keep};
}

ScaledArray read_operand(Reader& in) {
  ScaledArray operand{in.argument(), {}, {}};
  const auto dims = operand.values.dims;
  expect(dims.size() >= 2 && is_gemm_operand(operand.values.type), "not a matmul operand");
  if (!in.flag()) return operand;
  operand.scale = in.argument();
  operand.blocks = in.params(dims.size());
  expect(operand.scale.type == DType::kF32 && operand.scale.dims.size() == dims.size(),
         "a scale has the wrong type");
  for (size_t d = 0; d < dims.size(); ++d) {
    const int64_t block = operand.blocks[d];
    const int64_t count = operand.scale.dims[d];
    expect(dims[d] == 0 ||
               (count > 0 && (block > 0 ? (dims[d] - 1) / block < count : dims[d] % count == 0)),
           "a scale does not cover its operand");
  }
  return operand;
}

Matmul read_matmul(Reader& in) {
  Matmul matmul{read_operand(in), read_operand(in), in.flag(), nullptr, nullptr, 0, in.result()};
  const size_t rank = matmul.a.values.dims.size();
  if (in.flag()) matmul.bias = typed<float>(in.argument(), DType::kF32, matmul.n());
  if (in.flag()) matmul.result_scale = typed<float>(in.argument(), DType::kF32, 1);
  matmul.dimension = in.param();
  expect(matmul.b.values.dims.size() == 2 && matmul.out.dims.size() == rank &&
             matmul.dimension < rank && can_finish(matmul.out.type),
         "the operands do not form a matmul");
  return matmul;
}

// Checks that `a` times the weight has the dimensions `product`.
void expect_product(const Matmul& matmul, std::vector<int64_t> a,
                    std::span<const int64_t> product) {
  expect(a.back() == matmul.b.values.dims[matmul.transpose_b ? 1 : 0], "the operands differ in K");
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

Request read_matmul_reduce_scatter(Reader& in) {
  const Matmul matmul = read_matmul(in);
  const std::vector<int64_t> product = times_ranks(matmul.out, matmul.dimension, in.ranks);
  expect_product(matmul, times_ranks(matmul.a.values, 0, 1), product);
  return MatmulReduceScatter{matmul, cut_planned(matmul, product, sizeof(float), in.ranks),
                             in.flag(), in.flag() ? ints(in.argument()) : nullptr};
}

Request read_all_gather_matmul(Reader& in) {
  const Matmul matmul = read_matmul(in);
  const Array& a = matmul.a.values;
  const std::vector<int64_t> whole = times_ranks(a, matmul.dimension, in.ranks);
  expect_product(matmul, whole, matmul.out.dims);
  Pieces gathered = cut_planned(matmul, whole, a.element_bytes, in.ranks);
  if (in.flag()) gathered.base = typed<std::byte>(in.result(), a.type, a.elements() * in.ranks);
  return AllGatherMatmul{matmul, gathered};
}

Access read_access(Reader& in, bool has_peer = true) {
  return {ints(in.argument(), 2), ints(in.result(), 2), has_peer ? ints(in.argument()) : nullptr};
}

Rows read_rows(Reader& in, const Array& array) {
  expect(!array.dims.empty(), "the data has no rows");
  return {array.data, static_cast<size_t>(array.dims[0]), array.row_bytes(),
          static_cast<size_t>(in.param()), ints(in.argument())};
}

Request read_put(Reader& in) {
  return Put{read_access(in), read_rows(in, in.argument()),
             in.flag() ? ints(in.argument()) : nullptr};
}

Request read_get(Reader& in) { return Get{read_access(in), read_rows(in, in.result())}; }

Request read_fetch_add(Reader& in) {
  const Access access = read_access(in);
  const Array addend = in.argument();
  expect(addend.elements() == 1 && addend.type >= DType::kS8 && addend.type <= DType::kU64,
         "the addend is not one integer");
  return FetchAdd{access, read_rows(in, addend), typed<std::byte>(in.result(), addend.type, 1)};
}

Request read_signal(Reader& in) { return Signal{read_access(in), ints(in.argument())}; }
Request read_wait(Reader& in) { return Wait{read_access(in), ints(in.argument())}; }
Request read_barrier(Reader& in) { return Barrier{read_access(in, false)}; }

// The token and any later operands are there only for their effect on XLA.
Envelope read_envelope(Reader& in, const Array& payload) {
  return {payload, ints(in.argument()), ints(in.argument()), ints(in.result())};
}

Request read_send(Reader& in) { return Send{read_envelope(in, in.argument())}; }
Request read_recv(Reader& in) { return Recv{read_envelope(in, in.result())}; }

Request read_check(Reader& in) {
  const Array values = in.argument();
  expect(values.elements() > 0, "there is no condition");
  return Check{{ints(values, values.elements()), values.elements()}, ints(in.result())};
}

}  // namespace

const std::array<Target, kTargetCount> kTargets{{
    {"jaxcoll_v1_exchange", read_exchange},
    {"jaxcoll_v1_permute", read_permute},
    {"jaxcoll_v1_reduce", read_reduce},
    {"jaxcoll_v1_move_rows", read_move_rows},
    {"jaxcoll_v1_matmul_reduce_scatter", read_matmul_reduce_scatter},
    {"jaxcoll_v1_all_gather_matmul", read_all_gather_matmul},
    {"jaxcoll_v1_put", read_put},
    {"jaxcoll_v1_get", read_get},
    {"jaxcoll_v1_fetch_add", read_fetch_add},
    {"jaxcoll_v1_signal", read_signal},
    {"jaxcoll_v1_wait", read_wait},
    {"jaxcoll_v1_barrier", read_barrier},
    {"jaxcoll_v1_send", read_send},
    {"jaxcoll_v1_recv", read_recv},
    {"jaxcoll_v1_check", read_check},
}};

Request decode(const Target& target, const Frame& frame, std::span<const int64_t> params,
               int ranks) {
  Reader reader(frame, params, ranks);
  return target.read(reader);
}

}  // namespace jaxcoll
