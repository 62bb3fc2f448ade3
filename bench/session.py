"""What a suite is given: how hard to measure, which cases, and where its rows go."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from bench.results import Ratio, Row, SuiteResult
from bench.tables import describe, format_ratio, has_words
from jaxcoll import Comparison, compare

T = TypeVar("T")

# The rounds, and the seconds that a sample lasts.
_EFFORT = {"full": (9, 0.025), "quick": (3, 0.01), "check": (1, 0.0)}


@dataclass(frozen=True)
class Session:
    mode: str = "full"  # "quick" takes fewer samples; "check" runs tiny cases and judges no time
    match: str = ""  # words that a case's description must have
    log: str | None = None  # a file of JSON lines, so that a suite's crash loses no earlier row

    @property
    def sample_seconds(self) -> float:
        return _EFFORT[self.mode][1]

    def pick(self, full: T, *, check: T, quick: T | None = None) -> T:
        return {"full": full, "quick": full if quick is None else quick, "check": check}[self.mode]

    def wants(self, table: str, case: Mapping[str, Any]) -> bool:
        return has_words(table, case, self.match)

    def compare(self, functions: Mapping[str, Callable[[], Any]], **options: Any) -> Comparison:
        """Times functions that have already run once, to be checked."""
        rounds, seconds = _EFFORT[self.mode]
        defaults = {"rounds": rounds, "warmup": 0, "min_time": seconds}
        return compare(functions, **defaults | options)

    def record(self, row: Row) -> None:
        if self.mode == "check":
            row = replace(row, ratios=[Ratio(ratio.name, ratio.value) for ratio in row.ratios])
        ratios = "; ".join(f"{ratio.name} {format_ratio(ratio)}" for ratio in row.ratios)
        self._write({"row": asdict(row)}, f"{describe(row.table, row.case)}  {ratios}")

    def record_times(
        self, table: str, case: dict[str, Any], times: Comparison, *ratios: Ratio
    ) -> None:
        medians = {name: timing.median for name, timing in times.items()}
        spreads = {name: timing.spread for name, timing in times.items()}
        self.record(Row(table, case, medians, list(ratios), "s", spreads))

    def note(self, text: str) -> None:
        self._write({"note": text}, text)

    def _write(self, entry: dict[str, Any], progress: str) -> None:
        if self.log is not None:
            print(f"  {progress}", file=sys.stderr, flush=True)
            with open(self.log, "a") as log:
                print(json.dumps(entry), file=log)

    def read_log(self) -> SuiteResult:
        lines = Path(self.log).read_text().splitlines() if self.log else []
        entries = [json.loads(line) for line in lines]
        rows = [Row.from_json(entry["row"]) for entry in entries if "row" in entry]
        return SuiteResult(self.mode, rows, [entry["note"] for entry in entries if "note" in entry])


def speedup(times: Comparison, over: str, target: float | None = None) -> Ratio:
    return Ratio(f"vs {over}", times.speedup("jaxcoll", over=over), target)
