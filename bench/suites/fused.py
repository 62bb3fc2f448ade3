"""The fused fp8 matmul and reduce-scatter against plain JAX, PyTorch and the FMA peak."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from bench import machine, plain, ranks
from bench.matmuls import SHAPES, TOLERANCE, Call, Matmul
from bench.results import Ratio
from bench.session import Session, speedup
from jaxcoll import Comparison, Timing, _native

# The speed-up over the best plain JAX, and the share of the FMA peak.
TARGETS = dict(zip(SHAPES, [(1.3, 0.8), (1.3, 0.8), (2, None), (3.5, None)], strict=True))


def over_best_plain(times: Any, target: float | None) -> Ratio:
    ratio = min(times.speedup("jaxcoll", over=name) for name in ("usual JAX", "tuned JAX"))
    return Ratio("vs best JAX", ratio, target)


def _import_torch(session: Session) -> Any:
    try:
        import torch
    except ImportError:
        session.note("torch: not installed, so not measured")
        return None
    session.note(f"torch: {torch.__version__}")
    torch.set_num_threads(1)
    return torch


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
    session.record_times("fused-paths", {"M, K, N": matmul.shape}, session.compare(calls))
    _native.set_vector_path(chosen)


def run(session: Session) -> None:
    torch = _import_torch(session)
    for shape in session.pick(SHAPES, check=[(4, 256, 128), (96, 1024, 512)]):
        case = {"M, K, N": shape}
        if not session.wants("fused", case):
            continue
        matmul = Matmul(ranks.line(2), shape)
        form, plain_calls = matmul.plain_forms(session.compare)
        calls = {"jaxcoll": matmul.fused(), **plain_calls}
        if torch is not None:
            calls["torch"] = _scaled_mm(torch, matmul)
        # Long enough to hide the start of its threads, and then scaled to this product.
        flops = session.pick(5e9, check=1e6)
        peak = machine.fma_peak(flops, pairs=machine.multiplies_pairs())
        times = session.compare(calls | {"FMA peak": peak})
        times["FMA peak"] = Timing(
            tuple(s * matmul.flops / flops for s in times["FMA peak"].samples)
        )
        over_plain, of_peak = TARGETS.get(shape, (None, None))
        ratios = [over_best_plain(times, over_plain), speedup(times, "FMA peak", of_peak)]
        ratios += [speedup(times, name) for name in ("usual JAX", "torch") if name in times]
        session.record_times("fused", case | {"tuned form": str(form)}, times, *ratios)
        _each_path(session, matmul, calls["jaxcoll"])
        if shape[0] <= 16:
            _each_form(session, matmul, calls["jaxcoll"])
