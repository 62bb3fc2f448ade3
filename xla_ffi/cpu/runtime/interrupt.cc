#include "cpu/runtime/interrupt.h"

#include <csignal>

namespace jaxcoll {
namespace {

using Handler = void (*)(int);

std::atomic<Handler> wrapped{nullptr};
std::atomic<Time> interrupted{0};

void on_interrupt(int signal) {
  interrupted = now();
  wrapped.load()(signal);
}

}  // namespace

Time last_interrupt() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const Handler current = action.sa_handler;
  const bool is_plain =
      (action.sa_flags & SA_SIGINFO) == 0 && current != SIG_DFL && current != SIG_IGN;
  // Only ever the first handler seen: a later one may itself be chaining to ours.
  if (is_plain && current != on_interrupt && (wrapped == nullptr || wrapped == current)) {
    wrapped = current;
    action.sa_handler = on_interrupt;
    sigaction(SIGINT, &action, nullptr);
  }
  return interrupted;
}

}  // namespace jaxcoll
