"""`compare`, on a clock that only the timed functions advance."""

import pytest

from jaxcoll._src import timing
from jaxcoll._src.timing import Timing, compare, format_seconds


class Clock:
    def __init__(self):
        self.now = 0.0
        self.log = []

    def perf_counter(self):
        return self.now

    def function(self, name, *durations):
        """Takes each of `durations` in turn, then the last for ever."""

        def call():
            self.now += durations[min(self.log.count(name), len(durations) - 1)]
            self.log.append(name)

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_the_median_ignores_warm_up_and_outliers(clock):
    f = clock.function("f", 500, 400, 1, 90, 3, 2, 4)
    result = compare({"f": f}, rounds=5, calls=1)["f"]
    assert result.samples == (1, 90, 3, 2, 4)
    assert result.median == 3
    assert result.spread == pytest.approx(2 / 3)


def test_rounds_interleave_and_rotate(clock):
    compare({name: clock.function(name, 1) for name in "abc"}, rounds=3, warmup=0, calls=1)
    assert "".join(clock.log) == "abcbcacab"


def test_fast_functions_are_repeated(clock):
    functions = {"fast": clock.function("fast", 0.125), "slow": clock.function("slow", 2)}
    times = compare(functions, rounds=3, warmup=0, min_time=1)
    assert (clock.log.count("fast"), clock.log.count("slow")) == (1 + 3 * 8, 1 + 3)
    assert times.speedup("fast", over="slow") == 16
    assert repr(times) == "fast    125 ms  (spread 0%)\nslow       2 s  (spread 0%)"


def test_a_call_lasts_until_its_results_are_ready(clock):
    class Pending:
        block_until_ready = staticmethod(clock.function("wait", 7))

    assert compare({"f": lambda: {"y": [Pending()]}}, rounds=1)["f"] == Timing((7,))


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(1234, "1230 s"), (0.0009996, "1 ms"), (2.344e-5, "23.4 µs"), (2e-7, "200 ns"), (0, "0 ns")],
)
def test_units(seconds, text):
    assert format_seconds(seconds) == text


@pytest.mark.parametrize(
    "option", [{"rounds": 0}, {"warmup": -1}, {"calls": 0}, {"min_time": float("nan")}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"compare: {next(iter(option))}"):
        compare({"f": int}, **option)


@pytest.mark.parametrize("functions", [[int], {"f": 3}])
def test_a_result_in_place_of_a_function_is_refused(functions):
    with pytest.raises(TypeError, match="must map names to callables"):
        compare(functions)
