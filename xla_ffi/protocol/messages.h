// What every back end says of a message: its full tag, its type, and why a recv refuses it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/error.h"
#include "protocol/hash.h"
#include "protocol/requests.h"

namespace jaxcoll {

// Ends the type of a message whose sender awaits its cotangents.
inline constexpr std::string_view kAwaitsCotangents = " (differentiated)";

// Those of backward messages lie above every int32.
constexpr int64_t full_tag(int64_t tag, MessageRole role) {
  return role == MessageRole::kBackward ? tag + (int64_t{1} << 33) : tag;
}

// And above those, the tags of barriers between hosts, which users never see.
inline constexpr int64_t kFirstBarrierTag = int64_t{1} << 34;

// The data of each leaf. In a message they lie one after another.
inline std::vector<std::span<std::byte>> leaves_of(const Envelope& envelope) {
  std::vector<std::span<std::byte>> leaves{{envelope.payload.data, envelope.payload.bytes()}};
  for (const Array& leaf : envelope.more) leaves.emplace_back(leaf.data, leaf.bytes());
  return leaves;
}

// Like "float32[4,3], int32[] at ['x'], ['n']". The end of a long one is replaced by a hash.
inline std::string type_of(const Envelope& envelope) {
  constexpr size_t kLongest = 150;
  std::string type = envelope.payload.describe();
  for (const Array& leaf : envelope.more) type.append(", ").append(leaf.describe());
  if (!envelope.paths.empty()) type.append(" at ").append(envelope.paths);
  if (type.size() <= kLongest) return type;
  size_t end = kLongest;
  while ((type[end] & 0xc0) == 0x80) --end;  // not inside a UTF-8 character
  return cat(type.substr(0, end), "... #", mix_all(0, type));
}

// Completes "the message from rank 1 with tag 0 ". Empty if a recv of type `like` may take it.
inline std::string why_refused(std::string_view sent, std::string_view like, MessageRole role) {
  const bool awaits = sent.ends_with(kAwaitsCotangents);
  if (awaits) sent.remove_suffix(kAwaitsCotangents.size());
  if (sent != like) return cat("is ", sent, " but `like` is ", like);
  if (!awaits || role == MessageRole::kDifferentiated) return "";
  return "is differentiated, but this recv is not, so its sender would wait for a gradient. Start "
         "the recv's chain with create_token(*after), with a differentiated array in `after`, in "
         "the same jax.grad as the send; or send lax.stop_gradient(x)";
}

// Completes "timed out waiting for rank 1 ".
inline std::string awaited_send(int64_t tag, MessageRole role) {
  if (role != MessageRole::kBackward) return cat("to send with tag ", tag);
  return cat("to send back the gradient of the message with tag ", tag,
             ". Its recv must be in the same jax.grad, and not in a separate program");
}

}  // namespace jaxcoll
