// psum, pmax, pmin and psum_scatter.
#include "kernels/reduce/reduce.h"

#include <algorithm>

#include "cpu/ops/ops.h"
#include "cpu/runtime/link.h"

namespace jaxcoll {
namespace {

// In one shot every rank reduces everything. In two, each reduces a share and then gathers the
// rest. That needs a second round, which is slow when ranks take turns on a core. All must choose
// alike.
bool wants_two_shots(size_t bytes, int ranks) {
  return ranks > 1 && bytes * (ranks - 1) > (size_t{128} << 10);
}

}  // namespace

Task run(Call& call, Reduce request) {
  const int ranks = call.group.size();
  const size_t bytes = request.send.piece_bytes();
  const bool two_shots = request.send.parts == 1 && wants_two_shots(bytes, ranks);
  // Shares end on cache lines, which is a multiple of every element size too.
  const size_t share = (bytes / ranks / 64 + 1) * 64;
  const auto start_of = [&](int rank) { return std::min(bytes, rank * share); };
  const size_t begin = two_shots ? start_of(call.group.rank) : 0;
  const size_t end = two_shots ? start_of(call.group.rank + 1) : bytes;

  std::byte* const out = request.out + begin;
  const Consumer consume = [&request, out](size_t done, Parts parts, size_t step) {
    const size_t count = step / size_of(request.type);
    if (request.average) {
      finish({.divisor = static_cast<float>(parts.size())}, parts, count, out + done);
    } else {
      reduce(request.type, request.op, parts, count, out + done);
    }
  };
  Link link(call);
  co_await link.combine(link.offer(request.send), begin, end - begin, consume);
  if (two_shots) {
    std::vector<Pull> pulls(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank == call.group.rank) continue;
      const size_t size = start_of(rank + 1) - start_of(rank);
      pulls[rank] = {Layout::dense(request.out + start_of(rank), size), 0, 0, size};
    }
    co_await link.pull(link.offer(Pieces::whole(out, end - begin)), pulls);
  }
  co_await link.close();
}

}  // namespace jaxcoll
