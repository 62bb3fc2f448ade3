"""What the fused op's options cost or save: `num_rows`, block scales and threads."""

import os
from typing import Any

import jaxcoll
from bench import machine, ranks
from bench.matmuls import SHAPES, Call, Matmul, Shape
from bench.results import Ratio
from bench.session import Session


def _with_threads(threads: str, call: Call) -> Call:
    def limited() -> Any:
        os.environ["JAXCOLL_THREADS"] = threads
        jaxcoll.initialize()  # reads the settings again, which a compiled program would not
        return call()

    return limited


def _num_rows(shape: Shape) -> dict[str, Call]:
    matmul, rows = Matmul(ranks.line(2), shape, scaling="row"), shape[0]
    return {"with": matmul.fused(live_rows=rows // 8), "without": matmul.fused(live_rows=rows)}


def _block_scales(shape: Shape) -> dict[str, Call]:
    scalings = {"with": "block", "without": "row"}
    return {key: Matmul(ranks.line(2), shape, scaling=s).fused() for key, s in scalings.items()}


def _threads(shape: Shape) -> dict[str, Call]:
    matmul = Matmul(ranks.line(1), shape, scaling="row")
    call, threads = matmul.unchecked_fused(), {"with": "2", "without": "1"}
    return {
        key: matmul.checked(f"{n} threads", _with_threads(n, call)) for key, n in threads.items()
    }


# The last, since it leaves its setting behind, is that of the threads.
_OPTIONS = [
    ("num_rows at an eighth, vs all rows", _num_rows, SHAPES[:1], 4),
    ("block scales, vs per-row", _block_scales, SHAPES, 1 / (1.35 if machine.uses_amx() else 1.15)),
    ("one rank on two cores, vs one", _threads, SHAPES[:2], 1.7),
]


def run(session: Session) -> None:
    for option, prepare, shapes, target in _OPTIONS:
        for shape in session.pick(shapes, check=[(64, 256, 256)]):
            case = {"option": option, "M, K, N": shape}
            if session.wants("family", case):
                times = session.compare(prepare(shape))
                ratio = Ratio("speed-up", times.speedup("with", over="without"), target)
                session.record_times("family", case, times, ratio)
