#include "cuda/failure.h"

#include <atomic>
#include <cstring>
#include <vector>

#include "protocol/faults.h"

namespace jaxcoll::gpu {
namespace {

std::string explain(const Cause& cause, const std::string& detail) {
  const int64_t* values = cause.values;
  const auto late = [&](const std::string& purpose) {
    return cat(timed_out(static_cast<double>(values[2]) / 1e9), "rank ", cause.peer, " to ",
               purpose, " (seen ", values[0], ", wanted ", values[1], ")");
  };
  switch (cause.why) {
    case Why::kText:
      return fill_in(detail, std::vector<int32_t>(values, values + kCauseValues));
    case Why::kFault:
      return jaxcoll::explain(
          {static_cast<Fault::Kind>(values[0]), values[1], values[2], values[3]});
    case Why::kNoOffer:
      return late(values[0] < values[1] ? "make the same call"
                                        : "make the same call; it was last in another launch");
    case Why::kNoData:
      return late("send its data");
    case Why::kNoSignal:
      return late(cat("signal on channel ", values[3]));
    case Why::kOtherCall:
      return cat("rank ", cause.peer, " is in another call, or has other shapes or arguments. ",
                 "On CUDA all ranks must make the same calls in the same order");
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
  // Kernels leave a report alone until it is cleared, so the rest can be read plainly.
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
