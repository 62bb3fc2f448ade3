// psum, pmax, pmin and psum_scatter.
#include "kernels/reduce/reduce.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/collective/link.h"
#include "cpu/ops/ops.h"
#include "cpu/ops/shares.h"
#include "protocol/hash.h"

namespace jaxcoll {
namespace {

void reduce_part(const Reduce& request, Parts parts, size_t bytes, std::byte* out) {
  const size_t count = bytes / size_of(request.type);
  if (request.average) {
    finish({.divisor = static_cast<float>(parts.size())}, parts, count, out);
  } else {
    reduce(request.type, request.op, parts, count, out);
  }
}

// Within a process a rank writes its share into every result, while that is in its L1 cache. This
// spares the second shot's pass over memory. The second round only tells that all have written.
Task reduce_for_all(Link& link, const Group& group, const Reduce& request, size_t begin,
                    size_t end) {
  static constexpr size_t kStreamedStep = size_t{16} << 10;  // longer, as each ends in a fence
  static constexpr size_t kCachedStep = size_t{4} << 10;
  const size_t bytes = request.send.bytes();
  const int round = link.expose(request.send, bytes, std::bit_cast<int64_t>(request.out));
  const Stores stores = stores_for(bytes, group.size());
  const Consumer consume = [&](size_t done, Parts whole, size_t length) {
    const size_t longest = stores == Stores::kCached ? kCachedStep : kStreamedStep;
    alignas(64) std::array<std::byte, kStreamedStep> room;
    const PerRank<const std::byte*> parts(whole.size());
    for (size_t at = 0; at < length; at += longest) {
      const size_t step = std::min(longest, length - at);
      for (size_t rank = 0; rank < whole.size(); ++rank) parts[rank] = whole[rank] + at;
      const size_t position = begin + done + at;
      std::byte* const sums = stores == Stores::kCached ? request.out + position : room.data();
      reduce_part(request, parts, step, sums);
      for (int rank = 0; rank < group.size(); ++rank) {
        auto* const out = std::bit_cast<std::byte*>(link.exposed_value(round, rank));
        if (out + position == sums) continue;
        copy(Layout::dense(out, bytes), position, Layout::dense(sums, step), 0, step, stores);
      }
    }
  };
  co_await link.combine(round, begin, end - begin, consume);
  co_await link.meet(link.expose(Pieces::whole(request.out, 0)));
}

Task reduce_under(uint64_t key, Call& call, Reduce request) {
  const int rank = call.group.rank;
  const size_t size = size_of(request.type);
  // A scattered sum has its share already.
  const Shares shares(request.send.piece_bytes() / size, size,
                      request.send.parts == 1 ? call.group.size() : 1);
  const size_t begin = shares.begin(rank) * size;
  const size_t end = shares.end(rank) * size;
  const Consumer consume = [&request, begin](size_t done, Parts parts, size_t step) {
    reduce_part(request, parts, step, request.out + begin + done);
  };
  Link link(call, key);
  if (shares.takes_two_shots() && call.group.is_local) {
    co_await reduce_for_all(link, call.group, request, begin, end);
  } else {
    co_await link.combine(link.expose(request.send), begin, end - begin, consume);
    if (shares.takes_two_shots()) co_await shares.gather(link, rank, request.out, size);
  }
  co_await link.close();
}

// The operands of several reductions, one after another.
class Packed {
 public:
  Packed(std::span<const Reduce> each, int ranks)
      : each_(each), parts_(ranks), bytes_(bytes_of(each)), room_(bytes_) {
    std::byte* const data = room_.data();
    size_t end = 0;
    for (const Reduce& one : each) {
      end = start_of(one, end) + one.send.run;
      std::copy_n(one.send.base, one.send.run, data + end - one.send.run);
    }
  }

  Pieces pieces() const { return Pieces::whole(room_.data(), bytes_); }

  // A Consumer of all ranks' like of this.
  void operator()(size_t done, Parts parts, size_t step) {
    size_t end = 0;
    for (const Reduce& one : each_) {
      const size_t start = start_of(one, end);
      end = start + one.send.run;
      const size_t from = std::max(start, done);
      const size_t to = std::min(end, done + step);
      if (from >= to) continue;
      for (size_t rank = 0; rank < parts.size(); ++rank) parts_[rank] = parts[rank] + (from - done);
      reduce_part(one, parts_, to - from, one.out + (from - start));
    }
  }

 private:
  static size_t start_of(const Reduce& one, size_t after) {
    return after + (-after & (size_of(one.type) - 1));
  }

  static size_t bytes_of(std::span<const Reduce> each) {
    size_t end = 0;
    for (const Reduce& one : each) end = start_of(one, end) + one.send.run;
    return end;
  }

  std::span<const Reduce> each_;
  PerRank<const std::byte*> parts_;
  size_t bytes_;
  Scratch room_;
};

}  // namespace

Task run(Call& call, Reduce request) { return reduce_under(call.site.marks().call, call, request); }

// To a peer this looks like the first reduction alone, with more bytes after it. Peers that run
// another branch or function may have merged others, or none. All ranks then see so in this round,
// take only the first from it, and make the others one by one.
Task run(Call& call, ReduceMany request) {
  bool is_alike = true;
  {
    Packed packed(request.each, call.group.size());
    const Pieces pieces = packed.pieces();
    const Consumer consume = std::ref(packed);
    const auto merged = static_cast<int64_t>(mix_all(0, request.calls) | 1);
    Link link(call, request.calls[0]);
    const int round = link.expose(pieces, pieces.bytes(), merged);
    co_await link.meet(round);
    for (int rank = 0; rank < call.group.size(); ++rank) {
      is_alike &= link.exposed_value(round, rank) == merged;
    }
    const size_t bytes = is_alike ? pieces.bytes() : request.each[0].send.run;
    co_await link.combine(round, 0, bytes, consume);
    co_await link.close();
  }
  for (size_t i = 1; i < request.each.size() && !is_alike; ++i) {
    co_await reduce_under(request.calls[i], call, request.each[i]);
  }
}

}  // namespace jaxcoll
