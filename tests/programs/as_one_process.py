"""Runs tests that were written for one process in each process of a job on two hosts.

Meshes take their devices from the hosts in turn. Whoever looks at an array sees all of it, or the
error of any process.
"""

import sys

import jax
import numpy as np
import pytest
import support
from jax._src.array import ArrayImpl
from jax.experimental import multihost_utils

import jaxcoll
from jaxcoll._src.core import agreement, settings

DEVICES = 3

_block = jax.block_until_ready
_value = ArrayImpl._value
_to_array = jaxcoll.SymmetricBuffer.to_array


def _block_everywhere(tree):
    error = None
    try:
        _block(tree)
    except jax.errors.JaxRuntimeError as caught:
        error = str(caught)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXCOLL_TIMEOUT", "100")  # a test may have shortened it
        errors = agreement.swap("test", [0, 1], error, lambda _: None, lambda: None)
    settings.load()
    if any(errors.values()):
        raise jax.errors.JaxRuntimeError("\n".join(filter(None, errors.values())))
    return tree


def _whole_value(array):
    if array.is_fully_addressable:
        return _value.fget(array)
    _block_everywhere(array)
    whole = np.zeros(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data
    parts = multihost_utils.process_allgather(whole.reshape(-1).view(np.uint8))
    return np.bitwise_or.reduce(parts).view(array.dtype).reshape(array.shape)


def _to_array_after_all_launches(buf):
    _to_array(buf)  # waits for this process's
    _block_everywhere(None)
    return _to_array(buf)


class _InStep:
    """As in one process, a test ends everywhere before the next begins."""

    def pytest_runtest_teardown(self):
        _block_everywhere(None)


def run_tests(*arguments):
    jaxcoll.initialize(network=True)
    support.devices = lambda: np.reshape(jax.devices(), (2, -1)).T.ravel()
    jax.block_until_ready, ArrayImpl._value = _block_everywhere, property(_whole_value)
    jaxcoll.SymmetricBuffer.to_array = _to_array_after_all_launches
    options = ["-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-W", "ignore"]
    status = pytest.main([*options, *arguments], plugins=[_InStep()])
    jax._src.dispatch.runtime_tokens.clear()  # the tests have seen these errors
    sys.exit(status)
