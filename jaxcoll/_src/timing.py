"""Times functions against each other."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxcoll._src.core import tracing


@dataclass(frozen=True)
class Timing:
    """Seconds for one call, as each round measured them."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range over the median. Smaller differences mean little."""
        if len(self.samples) < 2 or self.median == 0:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.median

    def __str__(self) -> str:
        return format_seconds(self.median)


class Comparison(dict[str, Timing]):
    """The timings by name. It prints as a table."""

    def speedup(self, name: str, *, over: str) -> float:
        return self[over].median / self[name].median

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(
            f"{name:<{width}}  {timing!s:>8}  (spread {timing.spread:.0%})"
            for name, timing in self.items()
        )


def format_seconds(seconds: float) -> str:
    """Three digits, in the unit that suits them."""
    rounded = float(f"{seconds:.3g}")
    for unit, size in ("s", 1.0), ("ms", 1e-3), ("µs", 1e-6):
        if rounded >= size:
            return f"{rounded / size:.4g} {unit}"
    return f"{rounded / 1e-9:.4g} ns"


def compare(
    functions: Mapping[str, Callable[[], Any]],
    *,
    rounds: int = 9,
    warmup: int = 2,
    min_time: float = 0.01,
    calls: int | None = None,
) -> Comparison:
    """Times functions of no arguments in turn, so that a change in load falls on all of them.

        times = compare({"lax": lambda: plain(x), "jaxcoll": lambda: native(x)})
        times["jaxcoll"].median, times.speedup("jaxcoll", over="lax")

    Each call lasts until the JAX arrays that it returns are ready. Launching a program takes tens
    of microseconds, so time a shorter op inside a `lax.fori_loop`.

    Args:
        rounds: the samples of each function. Each round starts with another one.
        warmup: the calls of each function beforehand, which compile it and fill the caches.
        min_time: the seconds that a sample should last. A faster function is called repeatedly.
        calls: the calls in each sample, in place of `min_time`. Give it when several processes
            time a collective, since they must all make the same calls.
    """
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise TypeError(
            "compare: functions must map names to callables, as in {'f': lambda: f(x)}, "
            f"but is {functions!r:.200}"
        )
    rounds = tracing.static_int("compare", "rounds", rounds, minimum=1)
    warmup = tracing.static_int("compare", "warmup", warmup, minimum=0)
    if calls is not None:
        calls = tracing.static_int("compare", "calls", calls, minimum=1)
    if not 0 <= min_time < math.inf:
        raise ValueError(f"compare: min_time={min_time} must be zero or more seconds")

    counts = {}
    for name, function in functions.items():
        for _ in range(warmup):
            _time(function, 1)
        counts[name] = calls or _calls_that_last(function, min_time)
    names = list(functions)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for index in range(len(names)):
            name = names[(turn + index) % len(names)]
            samples[name].append(_time(functions[name], counts[name]))
    return Comparison({name: Timing(tuple(samples[name])) for name in names})


def _calls_that_last(function: Callable[[], Any], seconds: float) -> int:
    return math.ceil(seconds / max(_time(function, 1), 1e-7)) if seconds else 1


def _time(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        # Blocking each time also avoids JAX's hang when many multi-device launches are queued.
        jax.block_until_ready(function())
    return (time.perf_counter() - start) / calls
