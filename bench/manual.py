"""Writes stored results into the manual. Each kind of CPU, by its vector path, has its own."""

import ast
import re
from dataclasses import replace
from pathlib import Path

from bench import headlines, tables
from bench.results import Ratio, Results, Row
from bench.suites import SUITES

HEADLINE_RUNS = 3

_GENERATED = re.compile(r"(<!-- bench: (\w+) (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def check(results: Results) -> None:
    problems = []
    leading = {headline.case.split()[0] for headline in headlines.HEADLINES}
    for name, suite in results.suites.items():
        if suite.failed:
            problems.append(f"{name} failed")
        elif suite.mode != "full":
            problems.append(f"{name} ran in {suite.mode} mode")
        elif suite.runs < HEADLINE_RUNS and any(row.table in leading for row in suite.rows):
            problems.append(f"{name} has a headline, and needs --runs {HEADLINE_RUNS}")
    found = headlines.found(results)
    problems += [
        f"no {each.case} {each.ratio}" for each in headlines.HEADLINES if each not in found
    ]
    if problems:
        raise ValueError(f"the docs take full runs, but: {'; '.join(problems)}")


def _range(ratio: Ratio) -> str:
    runs = ratio.runs or [ratio.value]
    return " to ".join(tables.format_speedup(pick(runs)) for pick in (min, max))


def parts(results: Results) -> dict[str, str]:
    """What the README and docs/performance.md may ask for."""
    found = headlines.found(results)
    lines = {
        h: [h.work, h.peer, tables.format_speedup(r.value), _range(r)] for h, r in found.items()
    }
    header = ["work", "against", "speed-up", "range of the runs"]
    front = [line[:3] for headline, line in lines.items() if headline.in_readme]
    return {
        "headlines": tables.markdown(header, list(lines.values())),
        "front": tables.markdown(header[:3], front),
    }


def refresh(page: str, results: Results) -> str:
    """Rewrites what stands between each `<!-- bench: PART PATH -->` and `<!-- end -->`."""
    texts, path = parts(results), results.machine["vector path"]
    return _GENERATED.sub(lambda m: f"{m[1]}{texts[m[2]]}{m[4]}" if m[3] == path else m[0], page)


def _without_targets(row: Row) -> Row:
    return replace(row, ratios=[replace(ratio, target=None) for ratio in row.ratios])


def figures(results: Results) -> str:
    """The page with every table."""
    lost = [
        [tables.describe(row.table, row.case), ratio.name, tables.format_speedup(ratio.value)]
        for row, ratio in headlines.losses(results)
    ]
    text = [
        f"# Figures on the path `{results.machine['vector path']}`\n",
        "Written by `python -m bench --docs`. [Performance](../performance.md) has the method.\n",
        tables.sections(results)["machine"],
        "## Where a peer is faster\n",
        tables.markdown(["case", "ratio", "speed-up"], lost) if lost else "In no case.\n",
    ]
    if absent := [name for name in SUITES if name not in results.suites]:
        text.append(f"These suites have not run on this CPU: {', '.join(absent)}.\n")
    for name, suite in results.suites.items():
        source = (Path(__file__).parent / "suites" / f"{name}.py").read_text()
        runs = "One run." if suite.runs == 1 else f"Medians of {suite.runs} runs."
        text += [f"## {name}\n", f"{ast.get_docstring(ast.parse(source))}\n", f"{runs}\n"]
        names = dict.fromkeys(row.table for row in suite.rows)
        for table in names:
            rows = [_without_targets(row) for row in suite.rows if row.table == table]
            text += [f"### {table}\n"] * (len(names) > 1) + [tables.table(rows)]
    return "\n".join(text)


def write(results: Results, root: Path) -> Path:
    """Returns the page of figures."""
    check(results)
    path = results.machine["vector path"]
    performance, marker = root / "docs/performance.md", f"<!-- bench: headlines {path} -->"
    if marker not in performance.read_text():
        raise ValueError(
            f"give this CPU a section in {performance}, with {marker} and <!-- end -->"
        )
    for page in performance, root / "README.md":
        page.write_text(refresh(page.read_text(), results))
    page = root / f"docs/figures/{path}.md"
    page.write_text(figures(results))
    return page
