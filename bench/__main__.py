"""Measures jaxcoll beside its peers, checks every result, and judges each ratio by its target."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from bench import machine, manual, tables
from bench.results import Results, SuiteResult, median_of
from bench.session import Session
from bench.suites import SUITES

ROOT = Path(__file__).parent.parent

# XLA's fp8 dot and MPI's reductions allocate on every call. They are several times faster if
# malloc keeps its memory and uses huge pages, so every contender runs that way.
_MALLOC = {"hugetlb": 1, "mmap_max": 0, "trim_threshold": 2**34, "arena_max": 1}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<12} {s.summary}" for name, s in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    modes = parser.add_mutually_exclusive_group()
    for mode, text in (
        ("quick", "take fewer and shorter samples"),
        ("check", "run tiny cases for their results, and judge no time"),
        ("report", "measure nothing; print and plot the stored results"),
        ("docs", "measure nothing; write the stored results into the manual"),
    ):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=text)
    add("--match", default="", metavar="WORDS", help="only cases with these words: 'psum 1MiB'")
    add("--runs", type=int, default=1, metavar="N", help="report the medians of N runs")
    add("--out", type=Path, default=ROOT / "bench" / "out", help="default: bench/out")
    add("--strict", action="store_true", help="exit with status 1 if a target is missed")
    parser.set_defaults(mode="full")
    return parser


def _run_suite(name: str, mode: str, match: str) -> SuiteResult:
    environment = {
        "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{key}={value}" for key, value in _MALLOC.items()),
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(SUITES[name].devices),
        "JAXCOLL_BACKEND": "native",
        # Otherwise its threads spin on after each reference product, into the timings.
        "OPENBLAS_THREAD_TIMEOUT": "4",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    start = time.monotonic()
    with tempfile.NamedTemporaryFile() as log:
        session = Session(mode, match, log.name)
        command = [sys.executable, "-m", "bench.suites", name, json.dumps(asdict(session))]
        status = subprocess.run(command, env=environment).returncode
        result = session.read_log()
    result.seconds, result.failed = time.monotonic() - start, status != 0
    result.mode += f" ({match})" if match else ""
    return result


def _measure(names: list[str], mode: str, match: str, runs: int, path: Path) -> Results:
    """Returns this run's results, and adds them to the stored ones of the same machine."""
    os.sched_setaffinity(0, machine.two_cores())  # the targets are for a core to each rank
    fresh = Results(machine.describe())
    stored = Results.load(path) if path.exists() else None
    earlier = stored.suites if stored and stored.machine == fresh.machine else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    done: dict[str, list[SuiteResult]] = {name: [] for name in names}
    # A suite's runs lie far apart, so that one busy spell cannot touch them all.
    for index, name in enumerate(names * runs, 1):
        print(f"[{index}/{len(names) * runs}] {name}: {SUITES[name].summary}", file=sys.stderr)
        done[name].append(result := _run_suite(name, mode, match))
        fresh.suites[name] = median_of(done[name])
        print(
            f"  {'FAILED' if result.failed else 'done'} in {result.seconds:.0f} s", file=sys.stderr
        )
        both = earlier | fresh.suites
        Results(fresh.machine, {key: both[key] for key in SUITES if key in both}).save(path)
    return fresh


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, not {options.runs}")
    try:
        from bench import plots
    except ImportError as error:
        parser.error(f"{error}. Install the extra: pip install '.[bench]'")
    path = options.out / "results.json"
    shown = None
    try:
        if options.mode not in ("report", "docs"):
            names = options.suites or list(SUITES)
            shown = _measure(names, options.mode, options.match, options.runs, path)
        stored = Results.load(path)
        if options.mode == "docs":
            plots.save(plots.headline(stored), manual.write(stored, ROOT).with_suffix(".png"))
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))
    shown = shown or stored
    (options.out / "results.md").write_text(tables.report(stored))
    plots.save_all(stored, options.out)
    print(f"\n{tables.report(shown)}\nThe JSON, the tables and the plots are in {options.out}")

    suites = shown.suites.values()
    missed = any(ratio.misses for suite in suites for row in suite.rows for ratio in row.ratios)
    return int(any(suite.failed for suite in suites) or (options.strict and missed))


if __name__ == "__main__":
    sys.exit(main())
