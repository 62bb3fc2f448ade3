"""The fused fp8 op on each value of `JAXCOLL_VECTOR`, and beside other ways to write the product.

"By 32 of N" maps over 32 of the weight's output rows at a time, "weight first" also makes those the
left operand, and "of K" scans along K. "torch" is `torch._scaled_mm`, without the reduce-scatter.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from bench import plain, ranks
from bench.matmuls import SHAPES, TOLERANCE, Call, Matmul
from bench.results import Ratio
from bench.session import Session, speedup
from bench.suites.fused import import_torch
from jaxcoll import Comparison, _native


def _scaled_mm(torch: Any, matmul: Matmul) -> Call:
    """Each rank's product on a thread of its own. It leaves out the reduce-scatter."""

    def fp8(x: np.ndarray) -> Any:
        return torch.from_numpy(np.ascontiguousarray(x.view(np.uint8))).view(torch.float8_e4m3fn)

    operands = [
        (fp8(a), fp8(b.T).T, torch.tensor(a_scale.item()), torch.tensor(b_scale.item()))
        for a, b, a_scale, b_scale in zip(*matmul.operands, strict=True)
    ]
    pool = ThreadPoolExecutor(len(operands))

    def call() -> list[Any]:
        return list(pool.map(lambda x: torch._scaled_mm(*x, out_dtype=torch.bfloat16), operands))

    ranks.check("torch._scaled_mm", torch.stack(call()).float(), matmul.products, TOLERANCE)
    return call


def _each_form(session: Session, matmul: Matmul, fused: Call) -> None:
    """With few rows, plain JAX's speed depends much on how it is written."""
    forms = plain.candidates(*matmul.shape)
    times = session.compare({"jaxcoll": fused} | {str(f): matmul.unfused(f) for f in forms})
    for form in (form for form in forms if not form.in_bf16):
        peers = {"plain JAX": str(form), "in bf16": str(replace(form, in_bf16=True))}
        row = Comparison({"jaxcoll": times["jaxcoll"]} | {k: times[v] for k, v in peers.items()})
        ratio = Ratio("vs plain JAX", min(row.speedup("jaxcoll", over=name) for name in peers))
        session.record_times(
            "fused-forms", {"M, K, N": matmul.shape, "form": str(form)}, row, ratio
        )


def _each_path(session: Session, matmul: Matmul, fused: Call) -> None:
    """What the op would take on a CPU that lacks some of this one's instructions."""

    def on(path: str) -> Any:
        _native.set_vector_path(path)
        return jax.block_until_ready(fused())

    chosen = _native.vector_path()
    calls = {path: matmul.checked(path, partial(on, path)) for path in _native.vector_paths()}
    session.record_times("fused-paths", {"M, K, N": matmul.shape}, session.compare(calls, rounds=3))
    _native.set_vector_path(chosen)


def run(session: Session) -> None:
    torch = import_torch(session)
    for shape in session.pick([SHAPES[0], SHAPES[2]], check=[(4, 256, 128)]):
        case = {"M, K, N": shape}
        if not session.wants("forms", case):
            continue
        matmul = Matmul(ranks.line(2), shape)
        fused = matmul.fused()
        _each_path(session, matmul, fused)
        if shape[0] <= 16:
            _each_form(session, matmul, fused)
        if torch is not None:
            times = session.compare({"jaxcoll": fused, "torch": _scaled_mm(torch, matmul)})
            session.record_times("fused-torch", case, times, speedup(times, "torch"))
