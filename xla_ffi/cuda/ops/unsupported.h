// The requests that have no kernel. LIMITS in jaxcoll/_src/cuda/backend.py keeps programs from
// them.
#pragma once

#include "cuda/planner.h"

namespace jaxcoll::gpu {

[[noreturn]] inline void refuse() { throw Error("it is not supported on CUDA"); }

inline void plan_op(const Planner&, const AllGatherMatmul&) { refuse(); }
inline void plan_op(const Planner&, const MatmulAllReduce&) { refuse(); }
inline void plan_op(const Planner&, const Send&) { refuse(); }
inline void plan_op(const Planner&, const Recv&) { refuse(); }

}  // namespace jaxcoll::gpu
