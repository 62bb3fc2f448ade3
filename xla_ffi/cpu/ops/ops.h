// The CPU algorithms, one for each request. They take it by value, since they outlive the handler.
#pragma once

#include "cpu/runtime/call.h"
#include "protocol/requests.h"

namespace jaxcoll {

Task run(Call& call, Exchange request);
Task run(Call& call, Permute request);
Task run(Call& call, Reduce request);
Task run(Call& call, MoveRows request);
Task run(Call& call, MatmulReduceScatter request);
Task run(Call& call, AllGatherMatmul request);
Task run(Call& call, Put request);
Task run(Call& call, Get request);
Task run(Call& call, FetchAdd request);
Task run(Call& call, Signal request);
Task run(Call& call, Wait request);
Task run(Call& call, Barrier request);
Task run(Call& call, Send request);
Task run(Call& call, Recv request);
Task run(Call& call, Check request);

}  // namespace jaxcoll
