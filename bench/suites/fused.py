"""`fused_scaled_matmul_reduce_scatter` on e4m3fn, giving bf16.

"oneDNN" is PyTorch's matmul of operands that are already bf16, on a thread for each rank, and then
our `psum_scatter` of bf16. The peak is that of the multiply instruction which the op uses, in a
loop over registers that takes turns with the op.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxcoll
from bench import machine, ranks
from bench.matmuls import SHAPES, TOLERANCE, Call, Matmul
from bench.results import Ratio, Row
from bench.session import Session, speedup

# The speed-up over the best plain JAX, without AMX and with it.
TARGETS = dict(zip(SHAPES, [(1.05, 2), (1.05, 2), (1.4, 3), (3, 3)], strict=True))


def over_best_plain(times: Any, target: float | None) -> Ratio:
    ratio = min(times.speedup("jaxcoll", over=name) for name in ("usual JAX", "tuned JAX"))
    return Ratio("vs best JAX", ratio, target)


def import_torch(session: Session) -> Any:
    try:
        import torch
    except ImportError:
        session.note("torch: not installed, so not measured")
        return None
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # PyTorch would multiply in a scalar loop, for minutes.
        session.note("torch: not measured, since its oneDNN has no bf16 matmul for this CPU")
        return None
    session.note(f"torch: {torch.__version__}")
    torch.set_num_threads(1)
    return torch


def _onednn(torch: Any, matmul: Matmul) -> Call:
    """The sum reads a JAX array that holds the same products, so no copy is counted."""
    operands = [
        [torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) for x in pair]
        for pair in matmul.in_bf16()
    ]
    pool = ThreadPoolExecutor(len(operands))

    def multiply() -> list[Any]:
        return list(pool.map(lambda pair: torch.mm(*pair), operands))

    _, _, a_scale, b_scale = matmul.operands
    products = (torch.stack(multiply()).float().numpy() * a_scale * b_scale).astype(jnp.bfloat16)
    scatter = partial(jaxcoll.psum_scatter, axis_name=ranks.AXIS, tiled=True)
    reduce = ranks.bind(scatter, matmul.mesh, products)
    ranks.check_parts("oneDNN", reduce(), matmul.wanted(), 2 * TOLERANCE)  # it rounds once more
    return lambda: (multiply(), reduce())[1]


def run(session: Session) -> None:
    torch, amx = import_torch(session), machine.uses_amx()
    for shape in session.pick(SHAPES, check=[(96, 1024, 512)]):
        case = {"M, K, N": shape}
        if not session.wants("fused", case):
            continue
        matmul = Matmul(ranks.line(2), shape)
        form, plain_calls = matmul.plain_forms(session.compare)
        calls = {"jaxcoll": matmul.fused(), **plain_calls}
        if torch is not None:
            calls["oneDNN"] = _onednn(torch, matmul)
        flops = session.pick(5e10 if amx else 5e9, check=1e6)  # hides the start of its threads
        peak = machine.fma_peak(flops, pairs=machine.multiplies_pairs())
        times = session.compare(calls | {"peak": peak})
        rates = {
            "jaxcoll": 2 * matmul.flops / times["jaxcoll"].median,
            "peak": 2 * flops / times.pop("peak").median,
        }
        ratios = [over_best_plain(times, TARGETS.get(shape, (None, None))[amx])]
        targets = {"usual JAX": None, "oneDNN": 1 if amx and shape in SHAPES[:2] else None}
        ratios += [speedup(times, name, targets[name]) for name in targets if name in times]
        session.record_times("fused", case | {"tuned form": str(form)}, times, *ratios)
        share = Ratio("share of the peak", rates["jaxcoll"] / rates["peak"])
        session.record(Row("fused-peak", case, rates, [share], "FLOP/s"))
