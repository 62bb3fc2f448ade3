"""The machine's copy and FMA limits, on both cores together."""

from bench import loops, machine
from bench.collectives import KIB, SIZES
from bench.results import Row
from bench.session import Session


def run(session: Session) -> None:
    flops = session.pick(5e9, check=1e6)
    peaks = {"f32 FMA": machine.fma_peak(flops)}
    if machine.multiplies_pairs():
        peaks["bf16 FMA"] = machine.fma_peak(flops, pairs=True)
    for name, timing in session.compare(peaks).items():
        rate = {"both cores": 2 * flops / timing.median}
        session.record(Row("limits", {"limit": name}, rate, unit="FLOP/s"))
    for size in session.pick([*SIZES[1:], 10 * SIZES[-1]], check=[64 * KIB]):
        seconds = loops.compare_loops(session, {"copy": machine.copier(size)})["copy"].median
        case = {"limit": "memcpy", "bytes": size}
        session.record(Row("limits", case, {"both cores": 2 * size / seconds}, unit="B/s"))
