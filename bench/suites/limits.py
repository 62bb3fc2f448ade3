"""How fast the machine copies, in a C loop on both cores together."""

from bench import loops, machine
from bench.collectives import KIB, SIZES
from bench.results import Row
from bench.session import Session


def run(session: Session) -> None:
    for size in session.pick([*SIZES[1:], 10 * SIZES[-1]], check=[64 * KIB]):
        seconds = loops.compare_loops(session, {"copy": machine.copier(size)})["copy"].median
        case = {"limit": "memcpy", "bytes": size}
        session.record(Row("limits", case, {"both cores": 2 * size / seconds}, unit="B/s"))
