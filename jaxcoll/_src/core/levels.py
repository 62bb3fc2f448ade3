"""Splits groups that span hosts into two levels: within each host, and between the hosts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxcoll import _native
from jaxcoll._src.core import hosts


@dataclass(frozen=True, eq=False)
class Levels:
    """Both tables are indexed by group, by host, and by a device's place on that host.

    Hosts come in the order of their first ranks, and a host's devices in the order of theirs.
    """

    positions: np.ndarray  # in the mesh, row-major
    ranks: np.ndarray

    @property
    def hosts(self) -> int:
        return self.ranks.shape[1]

    @property
    def per_host(self) -> int:
        return self.ranks.shape[2]

    @property
    def within(self) -> list[list[int]]:
        """The positions of each group's devices on each host."""
        return self.positions.reshape(-1, self.per_host).tolist()

    @property
    def between(self) -> list[list[int]]:
        """The positions of each group's devices that have the same place on their hosts."""
        return self.positions.swapaxes(1, 2).reshape(-1, self.hosts).tolist()

    @property
    def is_host_by_host(self) -> bool:
        """Whether the ranks of each host are consecutive, in every group."""
        return _count_up(self.ranks)

    @property
    def hosts_take_turns(self) -> bool:
        """Whether the ranks go round the hosts, in every group."""
        return _count_up(self.ranks.swapaxes(1, 2))


def _count_up(ranks: np.ndarray) -> bool:
    return bool((np.diff(ranks.reshape(len(ranks), -1)) == 1).all())


def split(groups: Sequence[Sequence[int]], processes: Sequence[int]) -> Levels | None:
    """`groups` has positions by rank, and `processes` the owner of each position.

    None unless all groups have the same number of hosts, and of devices on each, both above one.
    """
    host_of = hosts.known_hosts().get
    tables = []
    for group in groups:
        by_host: dict[int | None, list[int]] = {}
        for rank, position in enumerate(group):
            by_host.setdefault(host_of(processes[position]), []).append(rank)
        tables.append(list(by_host.values()))
    (count, per_host), *others = {(len(table), len(own)) for table in tables for own in table}
    if others or count == 1 or not 1 < per_host <= _native.MAX_RANKS:
        return None
    ranks = np.array(tables)
    return Levels(np.array([np.take(*pair) for pair in zip(groups, ranks, strict=True)]), ranks)
