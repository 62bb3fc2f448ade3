"""A profile reads as docs/tour.md says."""

import time

import jax
import numpy as np
from support import make_mesh, on_each

import jaxcoll


def test_an_op_that_waits_lasts_from_its_bar_to_its_end_mark(tmp_path):
    def sleep(seconds):
        time.sleep(float(seconds))
        return seconds

    def late_sum(seconds):
        return jaxcoll.psum(jax.pure_callback(sleep, seconds, seconds), "x")

    mapped = on_each(late_sum, make_mesh(2), check_vma=False)
    mapped(np.zeros(2, np.float32)).block_until_ready()
    with jax.profiler.trace(tmp_path):
        mapped(np.array([0, 2], np.float32)).block_until_ready()
        time.sleep(0.5)  # the mark is written after the result is ready
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    events = [e for plane in profile.planes for line in plane.lines for e in line.events]

    def by_start(name):
        return sorted((e for e in events if e.name.split(".")[0] == name), key=lambda e: e.start_ns)

    early, late = by_start("jaxcoll_psum")
    assert early.end_ns < late.start_ns  # so the bar leaves out the wait
    marks = by_start("end: jaxcoll_psum")
    assert len(marks) == 2
    assert marks[0].start_ns > late.start_ns
