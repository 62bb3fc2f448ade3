// Noticing Ctrl-C while Python's main thread is blocked inside XLA.
#pragma once

#include "cpu/runtime/settings.h"

namespace jaxcoll {

// When SIGINT last arrived, or 0. Each call also puts our handler back in front of Python's, since
// notebook kernels reinstall theirs for every cell.
Time last_interrupt();

}  // namespace jaxcoll
