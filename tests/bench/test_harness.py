"""The benchmark's own checks must be able to fail, and its reports must say what was measured."""

import json
import os
import re
import shutil
import sys
import time
from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import multihost_utils

import jaxcoll
from bench import ROOT, changes, headlines, loops, manual, plain, ranks, tables
from bench.collectives import OPS, Problem
from bench.jobs import Job
from bench.results import Ratio, Results, Row, SuiteResult, median_of
from bench.session import Session


@pytest.mark.parametrize("op", OPS)
def test_expected_values_match_lax(op):
    Problem.of(op, 256, 4).loop(lax, ranks.line(4))


def test_a_wrong_result_is_noticed():
    problem = Problem.of("psum", 256, 2)
    with pytest.raises(AssertionError, match="pmax on rank 0 is wrong"):
        loops.checked_loop(
            "pmax", lambda x: jaxcoll.pmax(x, "x"), [problem.x], problem.wanted, ranks.line(2)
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
    # Its suites have other names now, and its rows are still shown and compared.
    assert "memcpy" in tables.report(Results.load(path))
    published = Results.load(manual.published_file({"vector path": "avx2"}))
    assert re.search(r"signals +\| 1 ", changes.report(Results.load(path), published))


def test_a_change_beyond_noise_is_listed():
    def run(form, *speedups):
        rows = [
            Row("t", {"M": m, "tuned form": form}, {}, [Ratio("vs lax", x)])
            for m, x in enumerate(speedups)
        ]
        return Results({}, {form: SuiteResult("quick", rows)})

    report = changes.report(run("a", 2, 2, 2), run("b", 1, 1.75, 4, 9))
    assert re.search(r"t +\| 3 +\| 0.95x +\| 0.50x +\| 2.00x", report)
    assert report.endswith(
        "1 of 3 ratios fell by over 20%, and 1 more have no earlier figure.\n"
        "- t 0: vs lax 2.00x, now 1.00x\n"
    )


def psums(speedup, mode="full"):
    case = {"op": "psum", "bytes": 1024}
    ratios = [Ratio("vs gloo", 90), Ratio("vs best MPI", speedup, 0.9)]
    return SuiteResult(mode, [Row("processes", case, {"jaxcoll": 1e-6 / speedup}, ratios)])


def three_runs(mode="full"):
    return median_of([psums(x, mode) for x in (2, 0.25, 0.5)])


@pytest.fixture
def manual_copy(tmp_path, monkeypatch):
    """Returns the published figures."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(manual, "ROOT", tmp_path)
    return Results.load(manual.published_file({"vector path": "avx2"}))


def test_the_docs_take_one_table_and_keep_the_others(manual_copy, tmp_path):
    machine = manual_copy.machine | {"software": "jaxcoll 9"}
    run = Results(
        machine, {"processes": three_runs("full (processes)"), "llama": psums(1, "quick")}
    )
    published = manual.write(run, ["processes", "memory"])
    assert published == Results.load(manual.published_file(machine))
    assert published.suites.pop("processes") != manual_copy.suites.pop("processes")
    assert published == manual_copy
    headline = r"best MPI \| 0.50x \| 0.25x-2.00x"
    assert re.search(headline, (tmp_path / "docs/performance.md").read_text())
    page = (tmp_path / "docs/design/figures/avx2.md").read_text()
    assert re.search(r"processes psum 1KiB +\| vs best MPI +\| 0.50x", page)
    assert page.count("Medians of 3 runs, with jaxcoll 9.") == 1
    assert "MISS" not in page


def test_the_published_headlines_are_those_of_the_published_figures(manual_copy):
    assert list(headlines.found(manual_copy)) == headlines.HEADLINES
    for page in ROOT / "README.md", ROOT / "docs/performance.md":
        assert manual.refresh(page.read_text(), manual_copy) == page.read_text()


def test_another_cpu_s_headlines_stay():
    page = "a\n<!-- bench: headlines amx -->\nstale\n<!-- end -->\n"
    other = page.replace("amx", "avx2")
    fresh = manual.refresh(page + other, Results({"vector path": "amx"}, {"s": three_runs()}))
    assert fresh.endswith(other)
    assert fresh.count("stale") == 1


def test_a_failed_run_is_not_averaged_away():
    assert median_of([psums(1), SuiteResult("full", failed=True), psums(1)]).failed


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (psums(1, "quick"), "processes ran in quick mode"),
        (psums(1), "processes has a headline, and needs --runs 3"),
        (SuiteResult("full", failed=True), "processes failed"),
        (three_runs("full (psum)"), "take whole tables"),
        (three_runs(), "is of another machine"),
    ],
)
def test_the_docs_take_only_full_results_of_their_machine(suite, message, manual_copy):
    machine = manual_copy.machine | {"software": ""}
    machine |= {"processor": "another"} if "machine" in message else {}
    with pytest.raises(ValueError, match=message):
        manual.write(Results(machine, {"processes": suite}), ["processes"])


def test_match_takes_whole_words():
    cases = Session("t", match="psum 1MiB").cases({"op": OPS, "bytes": [2**10, 2**20]})
    assert list(cases) == [({"op": "psum", "bytes": 2**20}, "psum", 2**20)]


def test_a_job_that_fails_is_noticed():
    with pytest.raises(ChildProcessError, match="t failed"):
        Job(len).run(Session("t"))


def _count_calls_of_unequal_length(session):
    made = []
    session.compare({"": lambda: made.append(time.sleep(0.001 + 0.004 * jax.process_index()))})
    first, second = multihost_utils.process_allgather(np.int32(len(made)))
    assert first == second


def test_the_processes_of_a_job_make_equally_many_calls(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # to find this module
    Job(_count_calls_of_unequal_length, devices=1, pair="processes").run(Session("x", "quick"))


def test_notebooks_are_stored_without_outputs():
    notebooks = list(ROOT.glob("bench/notebooks/*.ipynb"))
    cells = [cell for path in notebooks for cell in json.loads(path.read_text())["cells"]]
    assert cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
