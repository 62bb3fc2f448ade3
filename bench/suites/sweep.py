"""Looks for cliffs between the kernels of the fused fp8 op.

The weight is `(K, N)` or, with `transpose_b`, `(N, K)`, in an even and an odd size. "Slowest vs
fastest" compares the four in a row. "Step" compares each with the row above, and is below 1 if more
rows take less time, or more than in proportion.
"""

from bench import ranks
from bench.matmuls import Matmul
from bench.results import Ratio
from bench.session import Session
from jaxcoll import Comparison

ROWS = (2, 4, 6, 8, 10, 14, 16, 18, 24, 32, 34, 48, 64, 66, 96, 128, 130, 192, 256, 384, 512)

# No cliff: nothing runs at less than this share of the speed of a neighbouring case.
TARGET = 0.67


def _smoothness(before: Comparison, now: Comparison, growth: float) -> float:
    """Below 1 if more rows take less time, or more than in proportion."""
    changes = [now[name].median / before[name].median for name in now]
    return min(min(change, growth / change) for change in changes)


def run(session: Session) -> None:
    mesh = ranks.line(2)
    k, n = session.pick((2048, 4096), check=(64, 128))
    counts = session.pick(ROWS, quick=(2, 8, 16, 32, 64, 128, 512), check=(2, 66))
    counts = [m for m in counts if session.wants("sweep", {"M": m})]
    calls = {}
    for weight in (k, n), (k - 1, n - 1):
        largest = Matmul(mesh, (max(counts, default=2), *weight), scaling="row")
        for layout, transpose_b in ("KN", False), ("NK", True):
            name = f"{weight[0]}x{weight[1]} {layout}"
            for m, call in largest.fused_on_first_rows(counts, transpose_b).items():
                calls[m, name] = call
    # All in one comparison, since neighbouring rows of the table are compared too.
    times = session.compare(calls, min_time=session.sample_seconds / 3)
    by_rows = {m: Comparison({key[1]: times[key] for key in times if key[0] == m}) for m in counts}
    for index, (m, now) in enumerate(by_rows.items()):
        medians = [timing.median for timing in now.values()]
        ratios = [Ratio("slowest vs fastest", min(medians) / max(medians), TARGET)]
        if index:
            fewer = counts[index - 1]
            ratios.append(Ratio("step", _smoothness(by_rows[fewer], now, m / fewer), TARGET))
        session.record_times("sweep", {"M": m}, now, *ratios)
