"""`fused_matmul_reduce_scatter` and `fused_all_gather_matmul` on bf16, against plain JAX."""

import jax.numpy as jnp

from bench import machine, ranks
from bench.matmuls import OPS, SHAPES, Matmul
from bench.session import Session, speedup
from bench.suites.fused import over_best_plain

TARGETS = (1.1, 1.5)  # without AMX and with it


def run(session: Session) -> None:
    for op, gathers in OPS.items():
        for shape in session.pick([SHAPES[0], *SHAPES[2:]], check=[(4, 64, 32)]):
            case = {"op": op, "M, K, N": shape}
            if not session.wants("bf16", case):
                continue
            matmul = Matmul(ranks.line(2), shape, jnp.bfloat16, gathers)
            form, plain_calls = matmul.plain_forms(session.compare)
            times = session.compare({"jaxcoll": matmul.fused(), **plain_calls})
            ratios = (
                over_best_plain(times, TARGETS[machine.uses_amx()]),
                speedup(times, "usual JAX"),
            )
            session.record_times("bf16", case | {"tuned form": str(form)}, times, *ratios)
