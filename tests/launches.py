"""Finds launches that failed without a test's having waited for their error.

JAX keeps a token for each launch that has effects. It forgets one without effects once its results
are dropped, so only those with effects can be found.
"""

import contextlib
import re
from unittest import mock

import jax
from jax._src import dispatch

_tokens = []


def _errors(tokens):
    for token in tokens:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            yield str(error)


@contextlib.contextmanager
def awaiting(pattern):
    """Launches within may fail in any way, as one error sets off others. Earlier ones, in this."""
    first = len(_tokens)
    yield
    earlier = _tokens[:first]
    _tokens[:] = [t for t in earlier if not any(re.search(pattern, e) for e in _errors([t]))]


@contextlib.contextmanager
def checked():
    keep = dispatch.RuntimeTokenSet.set_output_runtime_token

    def record(self, device, token):
        _tokens.append(token)
        keep(self, device, token)

    try:
        with mock.patch.object(dispatch.RuntimeTokenSet, "set_output_runtime_token", record):
            yield
        errors = set(_errors(_tokens))
        assert not errors, f"the test did not await these errors: {errors}"
    finally:
        _tokens.clear()
        # JAX would raise the awaited ones again, at the next barrier or at exit.
        dispatch.runtime_tokens.clear()
