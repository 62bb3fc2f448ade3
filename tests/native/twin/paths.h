// Lets a CPU run a vector path that it lacks.
#pragma once

#include <string>

#include "kernels/gemm/kernel.h"
#include "kernels/paths.h"

namespace jaxcoll::kernels {

namespace amx_twin {
extern const Isa kIsa;
}
namespace amxint8_twin {
extern const Isa kIsa;
}
namespace avx512vnni_twin {
extern const Isa kIsa;
}
namespace avx512bf16_twin {
extern const Isa kIsa;
}
namespace avx512_twin {
extern const Isa kIsa;
}

// The same loops over twins of their instructions. The last set, AVX2, has none: its source is also
// that of the portable path, which stands in where the CPU lacks it.
inline Path twin_of(Path path) {
  for (const Isa*& isa : path.isas) {
    for (const Isa* twin : {&amx_twin::kIsa, &amxint8_twin::kIsa, &avx512vnni_twin::kIsa,
                            &avx512bf16_twin::kIsa, &avx512_twin::kIsa}) {
      if (twin->name == std::string(isa->name) + "_twin") isa = twin;
    }
  }
  for (const Path& other : all_paths()) {
    if (other.isas.front() == path.isas.back() && !other.is_usable) {
      path.isas.back() = all_paths().back().isas.front();
    }
  }
  return path;
}

}  // namespace jaxcoll::kernels
