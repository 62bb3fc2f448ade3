"""The machine's copy and FMA limits, on both cores together."""

from bench import loops, machine
from bench.collectives import KIB, SIZES
from bench.results import Row
from bench.session import Session


def run(session: Session) -> None:
    flops = session.pick(5e9, check=1e6)
    seconds = session.compare({"FMA": machine.fma_peak(flops)})["FMA"].median
    case = {"limit": "f32 FMA"}
    session.record(Row("limits", case, {"both cores": 2 * flops / seconds}, unit="FLOP/s"))
    for size in session.pick([*SIZES[1:], 10 * SIZES[-1]], check=[64 * KIB]):
        seconds = loops.compare_loops(session, {"copy": machine.copier(size)})["copy"].median
        case = {"limit": "memcpy", "bytes": size}
        session.record(Row("limits", case, {"both cores": 2 * size / seconds}, unit="B/s"))
