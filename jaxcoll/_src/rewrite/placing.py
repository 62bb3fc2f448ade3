"""Gives one of XLA's collectives its table of groups and ranks, if the handlers can serve it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from jaxcoll import _native
from jaxcoll._src.core import hosts, levels
from jaxcoll._src.core.groups import Placement
from jaxcoll._src.hlo.graph import LeftAlone, Node, Program
from jaxcoll._src.hlo.groups import groups_of


# From JAX 0.12 on, XLA's collectives meet only in equal executables. So the next two give the same
# answer in all processes of a program.
def devices_on_a_host(program: Program) -> int:
    """How many of the program's share one host's cores, at most."""
    hosts_of_devices = Counter(map(hosts.known_hosts().get, program.processes))
    return max(hosts_of_devices.values(), default=1)


def vector_path(processes: Iterable[int]) -> str:
    """The one by which dots are judged."""
    best = _native.vector_paths()[0]
    if not best.startswith(("amx", "avx")):  # the rules for more gains were measured on x86
        return "portable"
    processes = set(processes)
    if len(processes) <= 1:
        return _native.vector_path()
    is_one_host = len(set(map(hosts.known_hosts().get, processes))) == 1
    return best if is_one_host else "x86"  # for which only the rules of all its paths hold


def place(collective: Node) -> Placement:
    return place_in(collective, _groups(collective))


def split(collective: Node) -> levels.Levels | None:
    """None unless its groups have two levels."""
    groups = _groups(collective)
    _check(collective, groups)
    return levels.split(groups, collective.home.program.processes)


def place_pairs(permute: Node) -> tuple[Placement, list[int]]:
    """Also each rank's source, or -1. Devices that no chain of pairs links need not meet."""
    everyone = list(range(len(permute.home.program.devices)))
    source_of = {pair.target: pair.source for pair in permute.proto.source_target_pairs}
    linked = {member: {member} for member in everyone}
    for target, source in source_of.items():
        joined = linked[target] | linked[source]
        linked.update(dict.fromkeys(joined, joined))

    def sources(group: Sequence[int]) -> tuple[int, ...]:
        return tuple(group.index(source_of[m]) if m in source_of else -1 for m in group)

    groups = [sorted(group) for member, group in linked.items() if member == min(group)]
    if len(set(map(sources, groups))) > 1:  # a call has one list of sources for all its groups
        groups = [everyone]
    return place_in(permute, groups), list(sources(groups[0]))


def _groups(collective: Node) -> list[list[int]]:
    everyone = list(range(len(collective.home.program.devices)))
    if collective.opcode == "all-to-all" or collective.proto.use_global_device_ids:
        return groups_of(collective.proto) or [everyone]
    return [everyone]  # its groups are of replicas, each with all partitions


def _check(collective: Node, groups: list[list[int]]) -> None:
    program = collective.home.program
    partitions = program.module.device_assignment.computation_devices
    if not collective.proto.HasField("channel_id") or len(partitions) != len(program.devices):
        raise LeftAlone("it is between replicas, not between the devices of a mesh")
    members = sorted(member for group in groups for member in group)
    if not members or members != list(range(len(program.devices))):
        raise LeftAlone("its groups do not have each device once")


def place_in(collective: Node, groups: list[list[int]]) -> Placement:
    _check(collective, groups)
    program = collective.home.program
    if (largest := max(map(len, groups))) > _native.MAX_RANKS:
        raise LeftAlone(f"a group of {largest} ranks is over the limit of {_native.MAX_RANKS}")
    owners = program.processes
    if not all(hosts.share_a_host("enable", [owners[m] for m in group]) for group in groups):
        raise LeftAlone("a group spans hosts, which share no memory")
    return Placement.of(program.devices, groups)
