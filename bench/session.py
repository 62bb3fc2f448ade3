"""What a table's function is given: how hard to measure, which cases, and where its rows go."""

import itertools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from bench.results import Ratio, Row, SuiteResult
from bench.tables import describe, format_ratio, has_words
from jaxcoll import Comparison, compare

T = TypeVar("T")
Case = dict[str, Any]

# The rounds, and the seconds that a sample lasts.
_EFFORT = {"full": (9, 0.025), "quick": (3, 0.01), "check": (1, 0.0)}


@dataclass(frozen=True)
class Session:
    table: str
    mode: str = "full"  # "quick" takes fewer samples; "check" runs tiny cases and judges no time
    match: str = ""  # words that a case's description must have
    log: str | None = None  # a file of JSON lines, so that a crash loses no earlier row

    @property
    def sample_seconds(self) -> float:
        return _EFFORT[self.mode][1]

    def pick(self, full: T, *, check: T, quick: T | None = None) -> T:
        return {"full": full, "quick": full if quick is None else quick, "check": check}[self.mode]

    def cases(self, columns: Mapping[str, Iterable[Any]]) -> Iterator[tuple[Any, ...]]:
        """Each wanted combination of the columns' values: its case, and then those values."""
        for values in itertools.product(*columns.values()):
            if has_words(self.table, case := dict(zip(columns, values, strict=True)), self.match):
                yield case, *values

    def compare(self, functions: Mapping[Any, Callable[[], Any]], **options: Any) -> Comparison:
        """Times functions that have already run once, to be checked."""
        rounds, seconds = _EFFORT[self.mode]
        options = {"rounds": rounds, "warmup": 0, "min_time": seconds} | options
        if jax.distributed.is_initialized() and "calls" not in options:
            # By their own clocks, the processes would make different numbers of calls, and hang.
            least = min(least_seconds(function) for function in functions.values())
            options["calls"] = max(math.ceil(options["min_time"] / least), 1)
        return compare(functions, **options)

    def fastest(self, functions: Mapping[T, Callable[[], Any]]) -> T:
        """The winner of a short trial. It is timed afresh, so luck here gains it nothing."""
        times = self.compare(functions, rounds=2)
        return min(times, key=lambda key: min(times[key].samples))

    def record(self, case: Case, values: dict[str, float], *ratios: Ratio, **fields: Any) -> None:
        """`fields` are those of `Row`: the values' unit, if not seconds, and their spreads."""
        shown = [Ratio(r.name, r.value) if self.mode == "check" else r for r in ratios]
        text = "; ".join(f"{ratio.name} {format_ratio(ratio)}" for ratio in shown)
        row = Row(self.table, case, values, shown, **fields)
        self._write({"row": asdict(row)}, f"{describe(self.table, case)}  {text}")

    def record_times(self, case: Case, times: Comparison, *ratios: Ratio) -> None:
        spreads = {name: timing.spread for name, timing in times.items()}
        self.record(case, {name: t.median for name, t in times.items()}, *ratios, spreads=spreads)

    def note(self, text: str) -> None:
        self._write({"note": text}, text)

    def _write(self, entry: dict[str, Any], progress: str) -> None:
        if self.log is not None:
            print(f"  {progress}", file=sys.stderr, flush=True)
            with open(self.log, "a") as log:
                print(json.dumps(entry), file=log)


def least_seconds(function: Callable[[], Any]) -> float:
    """Equal in all processes, so that they can repeat it equally often."""
    timing = compare({"": function}, rounds=2, warmup=0, calls=1)[""]
    return float(multihost_utils.process_allgather(np.float32(min(timing.samples))).min())


def read_log(path: str, mode: str) -> SuiteResult:
    entries = [json.loads(line) for line in Path(path).read_text().splitlines()]
    rows = [Row.from_json(entry["row"]) for entry in entries if "row" in entry]
    return SuiteResult(mode, rows, list({e["note"]: None for e in entries if "note" in e}))


def speedup(
    times: Comparison, over: str, target: float | None = None, among: Iterable[str] = ()
) -> Ratio:
    """Of "jaxcoll" over a peer, or over the fastest `among` several, which `over` then names."""
    value = min(times.speedup("jaxcoll", over=peer) for peer in among or [over])
    return Ratio(f"vs {over}", value, target)
