"""The compiler pass for GPUs.

Before XLA schedules a program, it orders the ops that wait. Afterwards it adds the calls that begin
and end a launch, which xla_ffi/cuda/launch.h describes.
"""

import functools
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import jax
from jax.extend import xla

from jaxcoll._src.core import jax_private
from jaxcoll._src.rewrite import hlo, identity, schema
from jaxcoll._version import __version__

_NEVER_WAITS = re.compile(r"jaxcoll_v\d+_(put|get|fetch_add|signal|send|check)")
_XLA_COLLECTIVE = re.compile(r"(ragged-)?all-|collective-|reduce-scatter")

Priority = tuple[int, int]  # the lowest goes first


@functools.cache
def install() -> None:
    """Not on import, since even an idle pass costs each compilation a copy of its module."""
    # A hit in the persistent cache skips the pass.
    jax_private.add_to_cache_key(lambda: f"jaxcoll {__version__} on CUDA")
    stages = xla.PipelineStage
    for stage, step in (stages.PRE_SCHEDULER, _order), (stages.POST_SCHEDULER, _enclose):
        run = functools.partial(_run, step)
        xla.register_hlo_module_transformation(
            run, name=f"jaxcoll_{stage.name}", stage=stage, platforms="cuda"
        )


def _run(step: Callable[[schema.Module], bool], serialized: bytes) -> bytes | None:
    if b"jaxcoll_v" not in serialized:
        return None
    module = schema.Module.FromString(serialized)
    return module.SerializeToString() if any(identity.find_calls(module)) and step(module) else None


def _number(config: str, name: str) -> int | None:
    found = re.search(rf"\b{name} = (-?\d+) : i64", config)
    return None if found is None else int(found[1])


def _priorities(module: schema.Module) -> dict[int, Priority]:
    """By id, for our calls and for the loops and branches that hold some."""
    priorities: dict[int, Priority] = {}
    for _, call in identity.find_calls(module):
        if (order := _number(hlo.config_of(module, call), "order")) is not None:
            priorities[call.id] = (3, order)
        else:
            priorities[call.id] = (1 if _NEVER_WAITS.fullmatch(call.custom_call_target) else 2, 0)
    inside: dict[int, list[Priority]] = {}
    for computation in module.computations:  # each comes after those that it calls
        for i in computation.instructions:
            if held := [p for called in i.called_computation_ids for p in inside[called]]:
                priorities[i.id] = min(p for p in held if p[0] == max(held)[0])
        inside[computation.id] = [
            priorities[i.id] for i in computation.instructions if i.id in priorities
        ]
    return priorities


def _order(module: schema.Module) -> bool:
    """A stream runs one kernel at a time, and XLA feels free to reorder calls that share no data.

    So what never waits goes as early as it can, then collectives, and last each `wait` and `recv`,
    in the order in which they were written.
    """
    if is_shared := jax.process_count() > 1:  # their programs may differ, as in a constant
        identity.schedule_alike(module)
    priorities = _priorities(module)
    if max(priorities.values())[0] < 3:
        return is_shared
    for computation in module.computations:
        if sum(i.id in priorities for i in computation.instructions) > 1:
            _chain(computation, _by_priority(computation, priorities), priorities)
    return True


def _by_priority(computation: schema.Computation, priorities: dict[int, Priority]) -> list[int]:
    missing = {i.id: {*i.operand_ids, *i.control_predecessor_ids} for i in computation.instructions}
    keys = {id: (priorities.get(id, (0, 0)), place, id) for place, id in enumerate(missing)}
    users = defaultdict(list)
    for id, inputs in missing.items():
        for other in inputs:
            users[other].append(id)
    ready = sorted(keys[id] for id, inputs in missing.items() if not inputs)
    order: list[int] = []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for user in users[order[-1]]:
            missing[user].remove(order[-1])
            if not missing[user]:
                heapq.heappush(ready, keys[user])
    return order


def _chain(computation: schema.Computation, order: Iterable[int], chained: Iterable[int]) -> None:
    """Puts the instructions in this order, and makes each of `chained` follow the one before."""
    places, wanted = {id: place for place, id in enumerate(order)}, set(chained)
    computation.instructions.sort(key=lambda i: places[i.id])
    for first, second in itertools.pairwise(i for i in computation.instructions if i.id in wanted):
        if first.id not in second.control_predecessor_ids:
            second.control_predecessor_ids.append(first.id)


def _enclose(module: schema.Module) -> bool:
    computations = {computation.id: computation for computation in module.computations}
    sequences = {entry.computation_id: entry.sequence.ids for entry in module.schedule.sequences}
    config = _launch_config(module)

    def add(computation_id: int, name: str, place: int) -> None:
        instructions = computations[computation_id].instructions
        call = instructions.add(
            id=max(i.id for i in instructions) + 1,
            name=f"jaxcoll_{name}.{computation_id}",
            opcode="custom-call",
            shape={"element_type": schema.S32, "layout": {"tail_padding": 1}},
            custom_call_target=f"jaxcoll_{name}",
            custom_call_api_version=schema.TYPED_FFI,
            custom_call_has_side_effect=True,
            backend_config=config.encode(),
        )
        sequences[computation_id].insert(place, call.id)

    entry = module.entry_computation_id
    add(entry, "begin", 0)
    add(entry, "end", len(sequences[entry]))
    identity.mark_calls(module)
    for body in {
        i.called_computation_ids[0]
        for computation in module.computations
        for i in computation.instructions
        if i.opcode == "while" and '"known_trip_count":{' not in hlo.config_of(module, i)
    }:
        add(body, "poll", 0)
    # Ops share the heap, so not even a graph with concurrent branches may run two at once.
    ours = _priorities(module)
    for id, sequence in sequences.items():
        _chain(computations[id], sequence, ours)
    return True


def _devices(config: str) -> tuple[int, str]:
    """How many a call lists, and that list. JAX spells it in one way, and StableHLO in another."""
    found = re.findall(r"\bdevices = (array<[^>]*>|dense<[^>]*> : tensor<(\d+)xi64>)", config)
    text, count = found[0]
    return int(count or text.count(",") + 1), text


def _launch_config(module: schema.Module) -> str:
    calls = [call for _, call in identity.find_calls(module)]
    configs = [hlo.config_of(module, call) for call in calls]
    targets = " ".join(call.custom_call_target for call in calls)
    count, devices = max(map(_devices, configs))
    opcodes = {i.opcode for computation in module.computations for i in computation.instructions}
    flags = {
        "is_alone": any(_number(config, "is_alone") for config in configs),
        "has_messages": "_send" in targets or "_recv" in targets,
        "has_gemms": "matmul" in targets,
        "has_xla_collectives": any(map(_XLA_COLLECTIVE.match, opcodes)),
    }
    return (
        f'{{name = "the launch", detail = "", params = array<i64>, devices = {devices}, '
        f"group_of = array<i64: {', '.join(map(str, range(count)))}>, "
        f"rank_of = array<i64: {', '.join('0' * count)}>, "
        + ", ".join(f"{name} = {value:d} : i64" for name, value in flags.items())
        + "}"
    )
