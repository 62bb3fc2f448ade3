#include "handlers/decode.h"

#include <algorithm>

#include "handlers/decode_attention.h"
#include "handlers/decode_matmul.h"
#include "handlers/reader.h"
#include "kernels/reduce/reduce.h"

namespace jaxcoll {
namespace {

Request read_exchange(Reader& in) {
  const Pieces send = cut(in.argument(), in.param(), in.ranks);
  const Pieces recv = cut(in.result(), in.param(), in.ranks);
  expect(send.piece_bytes() == recv.piece_bytes(), "the pieces differ in size");
  return Exchange{send, recv};
}

// all_to_all as XLA spells it, with an array for each rank on either side.
Request read_exchange_parts(Reader& in) {
  ExchangeParts parts;
  for (size_t rank = 0; rank < in.ranks; ++rank) {
    const Array x = in.argument();
    const Array out = in.result();
    parts.send.push_back(Layout::dense(x.data, x.bytes()));
    parts.recv.push_back(Layout::dense(out.data, out.bytes()));
    expect(x.bytes() == parts.send[0].run && out.bytes() == x.bytes(), "the parts differ in size");
  }
  return parts;
}

// A view is its array's index, an offset, a run, a number of axes, and their counts and strides.
std::vector<Layout> read_views(Reader& in, Array (Frame::*array_at)(size_t) const) {
  std::vector<Layout> views;
  for (int64_t left = in.param(); left > 0; --left) {
    const Array array = (in.frame().*array_at)(in.param());
    const size_t offset = in.param();
    const size_t run = in.param();
    const auto grid = in.params(2 * static_cast<size_t>(in.param()));
    const size_t bytes = array.bytes();
    const char* const outside = "a view leaves its array";
    expect(run > 0 && run <= bytes && offset <= bytes - run, outside);
    size_t room = bytes - run - offset;
    size_t runs = 1;
    for (size_t at = 0; at < grid.size(); at += 2) {
      const size_t count = grid[at];
      const size_t stride = grid[at + 1];
      expect(count > 1 && count <= bytes / run / runs && stride <= room / (count - 1), outside);
      room -= stride * (count - 1);
      runs *= count;
    }
    views.push_back({array.data + offset, run, grid.empty() ? run : grid[1], runs, nullptr,
                     grid.size() > 2 ? grid.data() : nullptr});
  }
  return views;
}

Request read_exchange_views(Reader& in) {
  ExchangeParts parts{read_views(in, &Frame::argument), read_views(in, &Frame::result),
                      in.params(in.flag() ? in.ranks : 0)};
  const auto& [send, recv, sources] = parts;
  expect((send.size() == 1 || send.size() == in.ranks) &&
             recv.size() == (sources.empty() ? in.ranks : 1) &&
             (sources.empty() || std::ranges::max(sources) < std::ssize(sources)),
         "the views or sources do not fit the group");
  const auto fits = [bytes = send[0].size()](const Layout& view) { return view.size() == bytes; };
  expect(std::ranges::all_of(send, fits) && std::ranges::all_of(recv, fits),
         "the views differ in size");
  return parts;
}

Request read_permute(Reader& in) {
  const Array x = in.argument();
  const Array out = in.result();
  const auto sources = in.params(in.ranks);
  expect(x.bytes() == out.bytes() && std::ranges::max(sources) < std::ssize(sources),
         "the result or a source does not fit");
  return Permute{x.data, out.data, x.bytes(), sources};
}

Reduce read_one_reduce(Reader& in) {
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

Request read_reduce(Reader& in) { return read_one_reduce(in); }

Request read_reduce_many(Reader& in) {
  ReduceMany many{{}, in.params(in.frame().results())};
  many.each.reserve(many.calls.size());
  while (many.each.size() < many.calls.size()) {
    expect(many.each.emplace_back(read_one_reduce(in)).send.parts == 1, "a sum is scattered");
  }
  expect(!many.each.empty(), "there is nothing to reduce");
  return many;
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

PeersArray* peers_in(const Array& array) {
  return typed<PeersArray>(array, DType::kU32, sizeof(PeersArray) / sizeof(uint32_t));
}

Request read_open_peers(Reader& in) {
  return OpenPeers{read_access(in, false), peers_in(in.result())};
}

// The further operands are there only to be waited for.
Request read_close_peers(Reader& in) {
  return ClosePeers{read_access(in, false), peers_in(in.argument())};
}

// The token, and any operands after the leaves, are there only for their effect on XLA.
Envelope read_envelope(Reader& in, Array (Reader::*next_leaf)()) {
  Envelope envelope{(in.*next_leaf)(), ints(in.argument()), ints(in.argument()), ints(in.result())};
  const int64_t role = in.frame().integer("role");
  expect(role >= 0 && role <= static_cast<int64_t>(MessageRole::kBackward), "no such role");
  envelope.role = static_cast<MessageRole>(role);
  envelope.paths = in.frame().text("paths");
  in.argument();
  for (int64_t left = in.frame().integer("leaves", 1); left > 1; --left) {
    envelope.more.push_back((in.*next_leaf)());
  }
  return envelope;
}

Request read_send(Reader& in) { return Send{read_envelope(in, &Reader::argument)}; }
Request read_recv(Reader& in) { return Recv{read_envelope(in, &Reader::result)}; }

Request read_attention(Reader& in) { return decode_attention(in.frame(), in.ranks); }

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
    {"jaxcoll_v1_matmul_reduce_scatter", read_v1_matmul_reduce_scatter},
    {"jaxcoll_v1_all_gather_matmul", read_v1_all_gather_matmul},
    {"jaxcoll_v2_matmul", read_matmul},
    {"jaxcoll_v1_ragged_dot", read_ragged_dot},
    {"jaxcoll_v1_put", read_put},
    {"jaxcoll_v1_get", read_get},
    {"jaxcoll_v1_fetch_add", read_fetch_add},
    {"jaxcoll_v1_signal", read_signal},
    {"jaxcoll_v1_wait", read_wait},
    {"jaxcoll_v1_barrier", read_barrier},
    {"jaxcoll_v1_open_peers", read_open_peers},
    {"jaxcoll_v1_close_peers", read_close_peers},
    {"jaxcoll_v1_send", read_send},
    {"jaxcoll_v1_recv", read_recv},
    {"jaxcoll_v1_check", read_check},
    {"jaxcoll_v1_exchange_parts", read_exchange_parts},
    {"jaxcoll_v1_attention", read_attention},
    {"jaxcoll_v1_exchange_views", read_exchange_views},
    {"jaxcoll_v1_reduce_many", read_reduce_many},
}};

Request decode(const Target& target, const Frame& frame, std::span<const int64_t> params,
               int ranks) {
  Reader reader(frame, params, ranks);
  return target.read(reader);
}

}  // namespace jaxcoll
