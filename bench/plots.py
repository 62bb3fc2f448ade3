"""Plots of the results."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from bench import headlines
from bench.results import Results, Row
from bench.tables import describe, format_bytes, format_speedup
from jaxcoll._src.timing import format_seconds

COLOURS = ["#1f63b5", "#e08214", "#2e9e6b", "#9467bd", "#c23b4b"]  # jaxcoll comes first


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=100)


def time_curves(axes: Axes, xs: Sequence[float], series: Sequence[dict[str, float]]) -> None:
    """Draws each contender's seconds over `xs`, on logarithmic axes."""
    names = {name: None for values in series for name in values}
    for name, colour in zip(names, itertools.cycle(COLOURS)):
        points = [(x, values[name]) for x, values in zip(xs, series, strict=True) if name in values]
        axes.loglog(*zip(*points, strict=True), "o-", color=colour, label=name, markersize=3)
    axes.yaxis.set_major_formatter(lambda seconds, _: format_seconds(seconds))
    axes.yaxis.set_minor_formatter("")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.25)


def _by_size(rows: Sequence[Row], title: str) -> Figure:
    ops = list({row.case["op"]: None for row in rows})
    columns = len(ops) if len(ops) < 6 else 4
    lines = -(-len(ops) // columns)
    figure = Figure(figsize=(1.5 + 3 * columns, 0.6 + 2.8 * lines), layout="constrained")
    grid = figure.subplots(lines, columns, sharey=True, squeeze=False)
    for axes, op in zip(grid.flat, ops, strict=False):
        sizes = [row.case["bytes"] for row in rows if row.case["op"] == op]
        time_curves(axes, sizes, [row.values for row in rows if row.case["op"] == op])
        axes.set_xticks(sizes, map(format_bytes, sizes), fontsize=8)
        axes.set_title(op)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"{title}: time for one op, by the input of each rank")
    return figure


def _sweep(rows: Sequence[Row], title: str) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    counts = [row.case["M"] for row in rows]
    time_curves(axes, counts, [row.values for row in rows])
    ticks = [count for count in counts if count.bit_count() == 1]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(title=title, xlabel="rows (M)", ylabel="time for one call")
    axes.legend()
    return figure


def _bars(results: Results) -> dict[str, float]:
    """The headlines, and then the worst loss of each table, if it is not among them."""
    found = headlines.found(results)
    bars = {f"{h.work}, vs {h.peer}".replace("`", ""): ratio.value for h, ratio in found.items()}
    by_size = sorted(headlines.losses(results), key=lambda loss: -loss[1].value)
    for row, ratio in {row.table: (row, ratio) for row, ratio in by_size}.values():
        if ratio not in found.values():
            bars[f"{describe(row.table, row.case)}, {ratio.name}"] = ratio.value
    return bars


def headline(results: Results) -> Figure:
    bars = _bars(results)
    figure = Figure(figsize=(10, 0.9 + 0.25 * len(bars)), layout="constrained")
    axes = figure.subplots()
    values = list(bars.values())
    colours = [COLOURS[0] if value >= 1 else COLOURS[-1] for value in values]
    axes.barh(list(bars), [value - 1 for value in values], left=1, color=colours, height=0.65)
    for position, value in enumerate(values):
        label = " " + format_speedup(value)
        axes.text(max(value, 1), position, label, va="center", fontsize=9)
    limits = 0.9 * min(*values, 1), 2 * max(*values, 1)
    axes.set(xscale="log", xlim=limits, ylim=(len(bars) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.tick_params(labelsize=9)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("jaxcoll's speed-up, two ranks on two CPU cores (log scale)", fontsize=9)
    return figure


_PLOTS: dict[str, tuple[Callable[[Sequence[Row], str], Figure], str]] = {
    "collectives-f32": (_by_size, "One process"),
    "processes": (_by_size, "Two processes"),
    "sweep": (_sweep, "The fused fp8 op, by the shape and layout of its weight"),
}


def save_all(results: Results, folder: Path) -> None:
    for table, (draw, title) in _PLOTS.items():
        if rows := results.rows(table):
            save(draw(rows, title), folder / f"{table}.png")
    if _bars(results):
        save(headline(results), folder / "headline.png")
