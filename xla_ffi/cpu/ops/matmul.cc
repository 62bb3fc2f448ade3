// The fused ops: matmul + reduce-scatter and all-gather + matmul.
#include <algorithm>

#include "cpu/ops/ops.h"
#include "cpu/ops/scales.h"
#include "cpu/runtime/link.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/workers.h"
#include "kernels/gemm/gemm.h"
#include "protocol/faults.h"

namespace jaxcoll {
namespace {

// A gathered operand that nobody wants back is held only a slab of rows at a time. Each slab
// streams the whole weight, so it should not be thinner than this needs.
constexpr size_t kSlabBytes = size_t{6} << 20;

// Elements of the final pass that are worth a thread. One core cannot draw a socket's bandwidth.
constexpr size_t kStoreShare = size_t{128} << 10;

// Everything about a product that needs the operands' dimensions, taken before the first wait.
class Product {
 public:
  Product(const Matmul& matmul, const Group& group, int a_shards)
      : a_scales_(matmul.a, matmul.a.values.dims.size() - 1, matmul.dimension, a_shards),
        b_scales_(matmul.b, matmul.transpose_b ? 1 : 0),
        team_(make_team(settings.threads > 0 ? settings.threads.load() : group.cores)),
        columns_(matmul.out.dims.back()),
        finish_{1, matmul.bias, matmul.result_scale != nullptr ? *matmul.result_scale : 1,
                matmul.out.type},
        out_(matmul.out.data) {
    gemm_.n = static_cast<int64_t>(matmul.n());
    gemm_.k = matmul.b.values.dims[matmul.transpose_b ? 1 : 0];
    gemm_.a.type = matmul.a.values.type;
    gemm_.b = {matmul.b.values.data, matmul.b.values.type,
               b_scales_.over(matmul.b.scale.as<float>())};
    gemm_.transpose_b = matmul.transpose_b;
    // With the columns scattered, this rank adds its slice of the bias.
    if (matmul.bias != nullptr && columns_ != matmul.n()) finish_.bias += group.rank * columns_;
  }

  size_t k() const { return gemm_.k; }
  size_t n() const { return gemm_.n; }
  void divide_by(int divisor) { finish_.divisor = static_cast<float>(divisor); }

  // Whether the f32 product is the result as it stands.
  bool is_final() const {
    return finish_.type == DType::kF32 && finish_.bias == nullptr && finish_.scale == 1;
  }

  // `a` points to row `first`.
  void multiply(const std::byte* a, const float* a_scale, size_t first, size_t rows, float* c) {
    gemm_.m = static_cast<int64_t>(rows);
    gemm_.a.data = a;
    gemm_.a.scale = a_scales_.over(a_scale, first);
    gemm_.c = c;
    gemm(gemm_, team_);
  }

  // Sums `count` floats of each part into the result, from its element `first` on.
  void store(size_t first, Parts parts, size_t count) const {
    if (team_.size == 1 || count < 2 * kStoreShare) return store_range(first, parts, 0, count);
    const auto tasks = static_cast<int64_t>((count + kStoreShare - 1) / kStoreShare);
    team_.run(tasks, [&](int64_t task, int /*worker*/) {
      store_range(first, parts, task * kStoreShare, std::min(count, (task + 1) * kStoreShare));
    });
  }

 private:
  void store_range(size_t first, Parts parts, size_t begin, size_t end) const {
    const std::byte* cursors[kMaxRanks];
    for (size_t at = begin, step = 0; at < end; at += step) {
      Finish how = finish_;
      step = end - at;
      if (how.bias != nullptr) {
        how.bias += (first + at) % columns_;
        step = std::min(step, columns_ - (first + at) % columns_);
      }
      for (size_t i = 0; i < parts.size(); ++i) cursors[i] = parts[i] + at * sizeof(float);
      finish(how, Parts(cursors, parts.size()), step, out_ + (first + at) * size_of(how.type));
    }
  }

  const ScaleMap a_scales_;
  const ScaleMap b_scales_;
  const Team team_;
  const size_t columns_;  // of this rank's result
  Finish finish_;
  std::byte* const out_;
  Gemm gemm_;
};

// The pulls that bring bytes `begin` to `end` of a gathered array to `to`.
std::vector<Pull> slab_pulls(const Pieces& gathered, int ranks, size_t begin, size_t end,
                             std::byte* to) {
  Pieces shifted = gathered;
  shifted.base = to - begin;
  std::vector<Pull> pulls(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const size_t position = gathered.bytes_before(rank, begin);
    pulls[rank] = {shifted.piece(rank), position, position,
                   gathered.bytes_before(rank, end) - position};
  }
  return pulls;
}

}  // namespace

Task run(Call& call, MatmulReduceScatter request) {
  const Matmul& matmul = request.matmul;
  const Array& a = matmul.a.values;
  const int64_t live = request.num_rows != nullptr ? *request.num_rows : a.dims[0];
  require(check_num_rows(live, a.dims[0]));
  const size_t rows = live * a.elements(1, a.dims.size() - 1);
  Product product(matmul, call.group, 1);
  if (request.average) product.divide_by(call.group.size());

  // The weight streams once for all destinations; each then reduces its piece where it lies.
  const size_t valid = rows * product.n() * sizeof(float);
  const Scratch partial(valid);
  request.partial.base = partial.data();
  product.multiply(a.data, matmul.a.scale.as<float>(), 0, rows, partial.data<float>());

  const size_t count = request.partial.bytes_before(call.group.rank, valid) / sizeof(float);
  std::fill(matmul.out.data + count * matmul.out.element_bytes,
            matmul.out.data + matmul.out.bytes(), std::byte{0});
  const Consumer consume = [&product](size_t done, Parts parts, size_t bytes) {
    product.store(done / sizeof(float), parts, bytes / sizeof(float));
  };
  Link link(call);
  const int round = link.offer(request.partial, valid, live);
  co_await link.meet(round);
  for (int rank = 0; rank < call.group.size(); ++rank) {
    const Fault fault = check_same_num_rows(rank, link.offered_value(round, rank), live);
    if (fault) call.fail({explain(fault)});
  }
  co_await link.combine(round, 0, count * sizeof(float), consume);
  co_await link.close();
}

Task run(Call& call, AllGatherMatmul request) {
  const Matmul& matmul = request.matmul;
  const int ranks = call.group.size();
  Product product(matmul, call.group, ranks);
  const size_t rows = matmul.out.elements(0, matmul.out.dims.size() - 1);
  const size_t row_bytes = product.k() * matmul.a.values.element_bytes;
  const bool is_wanted = request.gathered.base != nullptr;
  const size_t slabs = is_wanted ? 1 : rows * row_bytes / kSlabBytes + 1;
  const size_t slab_rows = (rows + slabs - 1) / slabs;
  const bool is_scaled = matmul.a.scale.data != nullptr;
  const size_t scale_bytes = is_scaled ? matmul.a.scale.bytes() : 0;

  const Scratch slab(is_wanted ? 0 : slab_rows * row_bytes);
  const Scratch scales(ranks * scale_bytes);
  const Scratch partial(product.is_final() ? 0 : slab_rows * product.n() * sizeof(float));
  std::byte* const a = is_wanted ? request.gathered.base : slab.data();

  Link link(call);
  const int round = link.offer(Pieces::whole(matmul.a.values.data, matmul.a.values.bytes()));
  if (is_scaled) {
    const Pieces all{nullptr, 1, scale_bytes, static_cast<size_t>(ranks)};
    const std::vector<Pull> pulls = slab_pulls(all, ranks, 0, all.bytes(), scales.data());
    co_await link.pull(link.offer(Pieces::whole(matmul.a.scale.data, scale_bytes)), pulls);
  }
  size_t first = 0;
  do {
    const size_t count = std::min(slab_rows, rows - first);
    const std::vector<Pull> pulls =
        slab_pulls(request.gathered, ranks, first * row_bytes, (first + count) * row_bytes, a);
    co_await link.pull(round, pulls);
    if (first + count == rows) co_await link.close();  // peers need not wait for our last GEMM

    float* c =
        product.is_final() ? matmul.out.as<float>() + first * product.n() : partial.data<float>();
    product.multiply(a, is_scaled ? scales.data<float>() : nullptr, first, count, c);
    if (!product.is_final()) {
      const std::byte* part = partial.data();
      product.store(first * product.n(), Parts(&part, 1), count * product.n());
    }
    first += count;
  } while (first < rows);
}

}  // namespace jaxcoll
