"""Whether ten times larger messages take ten times as long.

"Proportion" is 1 if the time grows tenfold, or as much as that of a plain copy where that grows
more, because the larger message falls out of a cache.
"""

from jax.sharding import Mesh

import jaxcoll
from bench import loops, machine, ranks
from bench.collectives import KIB, PATTERNS, SIZES, Problem
from bench.results import Ratio
from bench.session import Session

# In proportion: a byte of the large message moves at least this fast, against one of the small.
TARGET = 0.67


def measure(session: Session, table: str, mesh: Mesh) -> None:
    cores = len(mesh.local_devices)
    for size in session.pick(SIZES[2:], quick=SIZES[2:3], check=[KIB]):
        # The larger message may fall out of a cache, which slows even a plain copy.
        copies = {"copy": size, "copy, tenfold": 10 * size}
        copiers = {name: machine.copier(n, cores) for name, n in copies.items()}
        for op in session.pick(PATTERNS[:4], check=PATTERNS[:1]):
            case = {"op": op, "bytes": size}
            if not session.wants(table, case):
                continue
            sizes = {"jaxcoll": size, "tenfold": 10 * size}
            both = {name: Problem.of(op, n, 2).loop(jaxcoll, mesh) for name, n in sizes.items()}
            times = loops.compare_loops(session, both | copiers)
            expected = max(10, times.speedup("copy", over="copy, tenfold"))
            proportion = expected / times.speedup("jaxcoll", over="tenfold")
            session.record_times(table, case, times, Ratio("proportion", proportion, TARGET))


def run(session: Session) -> None:
    measure(session, "scaling", ranks.line(2))
