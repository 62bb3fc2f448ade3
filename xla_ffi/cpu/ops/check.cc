// Raises an error that depends on traced values, without a trip to Python.
#include "cpu/ops/ops.h"
#include "protocol/faults.h"

namespace jaxcoll {

Task run(Call& call, Check request) {
  if (request.values[0] != 0)
    throw Error(fill_in(call.placement.detail, request.values.subspan(1)));
  *request.zero = 0;
  co_return;
}

}  // namespace jaxcoll
