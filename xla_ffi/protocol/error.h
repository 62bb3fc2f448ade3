// The exception that ends an op, and the text that goes into it.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace jaxcoll {

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Its text says only what went wrong. Whoever reports it adds the op and the rank.
class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(const char* first, const Parts&... rest) : runtime_error(cat(first, rest...)) {}
  explicit Error(const std::string& text) : runtime_error(text) {}
};

}  // namespace jaxcoll
