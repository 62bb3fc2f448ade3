"""Launches and calls find their partners, whatever else differs between the processes."""

import pytest
from jobs import run_program


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_processes_that_differ(devices):
    run_program("matching", "run", processes=2, devices=devices)


@pytest.mark.parametrize(
    ("processes", "devices"),
    [
        (2, 1),
        pytest.param(2, 2, marks=pytest.mark.slow),
        pytest.param(3, 1, marks=pytest.mark.slow),
    ],
)
def test_random_jobs_agree_with_lax(processes, devices):
    run_program("random_jobs", "run", 0, 25, processes=processes, devices=devices)
