#include "cuda/failure.h"

#include <atomic>
#include <cstring>
#include <vector>

#include "protocol/faults.h"

namespace jaxcoll::gpu {
namespace {

std::string explain(const Cause& cause, const std::string& detail) {
  const int64_t* values = cause.values;
  const auto timed_out = [&](const std::string& purpose) {
    return cat("timed out after ", static_cast<double>(values[2]) / 1e9,
               " s (JAXCOLL_TIMEOUT) waiting for rank ", cause.peer, " to ", purpose, " (seen ",
               values[0], ", wanted ", values[1], ")");
  };
  switch (cause.why) {
    case Why::kText:
      return fill_in(detail, std::vector<int32_t>(values, values + kCauseValues));
    case Why::kFault:
      return jaxcoll::explain(
          {static_cast<Fault::Kind>(values[0]), values[1], values[2], values[3]});
    case Why::kNoOffer:
      return timed_out(values[0] < values[1] ? "make the same call"
                                             : "make the same call; it was last in another launch");
    case Why::kNoData:
      return timed_out("send its data");
    case Why::kNoSignal:
      return timed_out(cat("signal on channel ", values[3]));
    case Why::kOtherCall:
      return cat("rank ", cause.peer, " is in another call, or has other shapes or arguments. ",
                 "On CUDA all ranks must make the same calls in the same order");
    case Why::kOtherRows:
      return cat("rank ", cause.peer, " sends ", values[0], " rows but this rank expects ",
                 values[1]);
    case Why::kOtherNumRows:
      return cat("num_rows is ", values[1], " here but ", values[0], " on rank ", cause.peer,
                 "; it must be equal on all ranks");
    case Why::kWrittenTwice:
      return cat("row ", values[0], " of the output would be written twice");
    case Why::kMoved:
      return "this device is not where the program was lowered to find it";
    case Why::kFreed:
      return "the buffer has been freed, or was not created on this device";
    case Why::kNotInMesh:
      return cat("peer ", cause.peer, " is not in the mesh that the buffer was created on");
    case Why::kHandleReused:
      return "this handle of the buffer was used twice in one run, so the order of the ops is "
             "undefined. Pass each op the handle that the previous op returned";
    case Why::kOtherShape:
      return "the handle is of a buffer with another shape or dtype";
    case Why::kNoAtomics:
      return cat("the link to peer ", cause.peer, " is not known to have atomics. They need ",
                 "NVLink, and both GPUs visible in this process");
  }
  return "the cause is unreadable";
}

}  // namespace

void set_text(Call& call, const std::string& name, const std::string& detail) {
  char text[sizeof(call.text)] = {};
  (name + '\n' + detail).copy(text, sizeof(text) - 1);
  std::memcpy(call.text, text, sizeof(text));
}

std::optional<std::string> read_report(Failure& report) {
  // No kernel writes to a report that is not cleared.
  if (std::atomic_ref(report.launch).load(std::memory_order_acquire) == 0) return std::nullopt;
  const uint64_t* words = report.words;
  Cause cause{static_cast<Why>(words[Failure::kWhy]), static_cast<int>(words[Failure::kPeer])};
  std::memcpy(cause.values, words + Failure::kValues, sizeof(cause.values));
  const auto* letters = reinterpret_cast<const char*>(words + Failure::kText);
  const std::string text(letters, strnlen(letters, sizeof(Call::text)));
  const size_t newline = text.find('\n');
  return cat(text.substr(0, newline), " on rank ", words[Failure::kRank], ": ",
             explain(cause, text.substr(newline + 1)));
}

void clear_report(Failure& report) {
  std::atomic_ref(report.launch).store(0, std::memory_order_release);
}

}  // namespace jaxcoll::gpu
