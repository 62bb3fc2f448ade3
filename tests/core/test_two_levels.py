"""Groups with several devices on each of several hosts, on loopback."""

import pytest
from jobs import run_program


def test_two_hosts_of_two_devices():
    run_program("two_levels", "two_by_two", processes=2, devices=2, hosts=2)


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "devices"), [(2, 3), (2, 4), (3, 2)])
def test_larger_jobs(hosts, devices):
    run_program("two_levels", "larger_jobs", processes=hosts, devices=devices, hosts=hosts)
