"""The fixture that fails a test for an error that it did not await."""

import jax
import launches
import numpy as np
import pytest
from support import fails_at_run_time, make_mesh, on_each

import jaxcoll


def test_an_error_that_nobody_awaits_is_found():
    send = on_each(lambda to: jaxcoll.send(jaxcoll.create_token(), to, to, "x"), make_mesh(2))
    quiet = on_each(lambda x: jax.debug.callback(lambda: None), make_mesh(2))
    nobody = np.full(2, 7, np.int32)

    def forget():
        with launches.checked():
            send(nobody)
            quiet(nobody)  # JAX itself keeps only a device's last launch

    with pytest.raises(AssertionError, match="did not await .* peer 7 is out of range"):
        forget()
    with launches.checked(), fails_at_run_time("peer 7 is out of range"):
        send(nobody).block_until_ready()
