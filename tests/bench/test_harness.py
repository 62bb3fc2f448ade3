"""The benchmark's own checks must be able to fail, and its reports must say what was measured."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcoll
from bench import loops, manual, plain, ranks, tables
from bench.collectives import OPS, Problem
from bench.results import Ratio, Results, Row, SuiteResult, median_of
from bench.session import Session

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("op", OPS)
def test_expected_values_match_lax(op):
    Problem.of(op, 256, 4).loop(lax, ranks.line(4))


def test_a_wrong_result_is_noticed():
    problem = Problem.of("psum", 256, 2)
    with pytest.raises(AssertionError, match="pmax on rank 0 is wrong"):
        loops.checked_loop(
            "pmax", lambda x: jaxcoll.pmax(x, "x"), problem.x, problem.wanted, ranks.line(2)
        )
    with pytest.raises(AssertionError, match="wrong by nan"):
        ranks.check("y", [np.nan], [1.0], 0.5)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x + 1, "has 0 collectives"),
        (lambda x: lax.psum(lax.psum(x, "x"), "x"), "has 2 collectives"),
        (lambda x: jaxcoll.psum(x, "x"), r"copies f32\[64\]"),  # its result cannot alias its input
    ],
)
def test_a_spoiled_loop_is_noticed(step, message):
    mesh = ranks.line(2)
    with pytest.raises(AssertionError, match=message):
        loops.Loop.of("loop", step, ranks.distribute(np.ones((2, 64), np.float32), mesh), mesh)


@pytest.mark.parametrize(
    "form", [plain.WHOLE, *(plain.Form(kind, 2) for kind in ("K", "N", "N, weight first"))], ids=str
)
def test_plain_forms_decode_every_finite_fp8_code(form):
    codes = np.arange(256, dtype=np.uint8)
    w = np.where(codes & 0x7F == 0x7F, 0, codes).view(plain.FP8).reshape(16, 16)
    got = form.multiply(jnp.eye(16, dtype=plain.FP8), jnp.asarray(form.store(w)), plain.FP8)
    np.testing.assert_array_equal(got, w.astype(np.float32))


def results(mode="full"):
    rows = [
        Row("t", {"bytes": size}, {"jaxcoll": 1e-6, "lax": 1e-6 * x}, [Ratio("vs lax", x, 7)])
        for size, x in [(1024, 7.0), (2**20, 6.999)]
    ]
    return Results({"processor": "p"}, {"s": SuiteResult(mode, rows, ["torch: missing"])})


def test_a_near_miss_reads_as_a_miss():
    assert tables.verdict(results()) == (
        "1 of 2 targets hold.\n\n- t 1MiB: vs lax 6.99x (7x: **MISS**)\n"
    )
    assert Ratio("nothing", np.nan, 1).misses


def test_json_round_trip_and_version(tmp_path):
    path = tmp_path / "results.json"
    results().save(path)
    assert Results.load(path) == results()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        Results.load(path)


def test_results_of_format_1_open_whole():
    path = ROOT / "tests/bench/data/results-v1.json"
    stored, loaded = json.loads(path.read_text()), asdict(Results.load(path))
    assert stored.pop("format_version") == 1
    for suite in loaded["suites"].values():
        assert suite.pop("runs") == 1
        assert suite["rows"]
        assert not any(ratio.pop("runs") for row in suite["rows"] for ratio in row["ratios"])
    assert loaded == stored


def psums(speedup, mode="full"):
    case = {"op": "psum", "bytes": 1024}
    ratios = [Ratio("vs gloo", 90), Ratio("vs best MPI", speedup, 0.9)]
    return SuiteResult(mode, [Row("processes", case, {"jaxcoll": 1e-6 / speedup}, ratios)])


def three_runs():
    return Results({"vector path": "amx"}, {"processes": median_of([*map(psums, (2, 0.25, 0.5))])})


def test_a_headline_is_the_median_against_the_strongest_peer():
    page = "a\n<!-- bench: headlines amx -->\nstale\n<!-- end -->\n"
    other = page.replace("amx", "avx2")
    fresh = manual.refresh(page + other, three_runs())
    assert re.search(r"the best MPI +\| 0.50x +\| 0.25x to 2.00x", fresh)
    assert fresh.endswith(other)
    assert fresh.count("stale") == 1


def test_the_figures_show_losses_and_no_targets():
    page = manual.figures(three_runs())
    assert re.search(r"processes psum 1KiB +\| vs best MPI +\| 0.50x", page)
    assert "MISS" not in page


def test_a_failed_run_is_not_averaged_away():
    assert median_of([psums(1), SuiteResult("full", failed=True), psums(1)]).failed


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (psums(1, "quick"), "processes ran in quick mode"),
        (psums(1), "processes has a headline, and needs --runs 3"),
        (SuiteResult("full", failed=True), "processes failed"),
        (three_runs().suites["processes"], "no fused 2x2048x4096"),
    ],
)
def test_the_docs_take_only_full_results(suite, message):
    with pytest.raises(ValueError, match=message):
        manual.check(Results({}, {"processes": suite}))


def test_match_takes_whole_words():
    session = Session(match="psum 1MiB")
    assert session.wants("t", {"op": "psum", "bytes": 2**20})
    assert not session.wants("t", {"op": "psum_scatter", "bytes": 2**20})


def test_notebooks_are_stored_without_outputs():
    notebooks = list(ROOT.glob("bench/notebooks/*.ipynb"))
    cells = [cell for path in notebooks for cell in json.loads(path.read_text())["cells"]]
    assert cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
