"""What a benchmark run records, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Ratio:
    """Oriented so that more is better for jaxcoll. It holds from `target` on."""

    name: str
    value: float
    target: float | None = None

    @property
    def misses(self) -> bool:
        return self.target is not None and not self.value >= self.target


@dataclass(frozen=True)
class Row:
    """One case of one table: a value for each contender, all measured together."""

    table: str
    case: dict[str, Any]
    values: dict[str, float]
    ratios: list[Ratio] = field(default_factory=list)
    unit: str = "s"  # or "B", "B/s", "FLOP/s", "tokens/s", or "" for a plain number
    spreads: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "ratios": [Ratio(**ratio) for ratio in data["ratios"]]})


@dataclass
class SuiteResult:
    mode: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # versions of peers, and what did not run
    seconds: float = 0.0
    failed: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "rows": [Row.from_json(row) for row in data["rows"]]})


@dataclass
class Results:
    machine: dict[str, str]
    suites: dict[str, SuiteResult] = field(default_factory=dict)

    def rows(self, table: str) -> list[Row]:
        return [row for suite in self.suites.values() for row in suite.rows if row.table == table]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        data = json.loads(path.read_text())
        if (version := data.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}")
        suites = {name: SuiteResult.from_json(suite) for name, suite in data["suites"].items()}
        return cls(data["machine"], suites)
