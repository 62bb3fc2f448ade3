"""The fused fp8 op against the best plain JAX, by the count of rows.

The weight is 2048 x 4096. One row is scattered by columns.
"""

from bench import machine, ranks
from bench.matmuls import Matmul
from bench.session import Session
from bench.suites.fused import over_best_plain

ROWS = (1, 4, 10, 32, 64, 100, 200, 500, 1024, 2048)


def run(session: Session) -> None:
    weight = session.pick((2048, 4096), check=(24, 16))
    for m in session.pick(ROWS, quick=ROWS[::3], check=[1]):
        if session.wants("rows", {"M": m}):
            matmul = Matmul(ranks.line(2), (m, *weight))
            form, plain_calls = matmul.plain_forms(session.compare)
            times = session.compare({"jaxcoll": matmul.fused(), **plain_calls})
            ratio = over_best_plain(times, 1.5 if m >= 100 and machine.uses_amx() else 1)
            session.record_times("rows", {"M": m, "tuned form": str(form)}, times, ratio)
