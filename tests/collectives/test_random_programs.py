import numpy as np
import pytest
from jax import lax
from programs.random_programs import random_input, random_program
from support import make_mesh, on_each

import jaxcoll


@pytest.mark.parametrize("devices", [2, 4, 8, 16])
@pytest.mark.parametrize("seed", range(4))
def test_random_program_matches_lax(devices, seed):
    seed += 100 * devices
    mesh = make_mesh(devices, seed=seed)
    x = random_input(seed, devices)
    expected = np.asarray(on_each(random_program(seed, lax), mesh)(x))
    ours = on_each(random_program(seed, jaxcoll), mesh)
    for _ in range(10):
        np.testing.assert_array_equal(ours(x), expected)
