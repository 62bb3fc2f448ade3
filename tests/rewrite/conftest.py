import pytest

import jaxcoll
from jaxcoll._src.rewrite import gains


@pytest.fixture
def enabled():
    jaxcoll.enable()
    yield
    jaxcoll.disable()


@pytest.fixture
def every_dot(enabled, monkeypatch):
    """The tests' dots are too small to gain."""
    monkeypatch.setattr(gains, "require_size", lambda n, k: None)
    monkeypatch.setattr(gains, "judge", lambda problem: "the test says so")
