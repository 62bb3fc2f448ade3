import os

import jax
import launches
import pytest
from hypothesis import HealthCheck, Phase, settings

# Compiling is most of the suite's time. This leaves XLA's own passes and scheduling as they are.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
os.environ.setdefault("JAXCOLL_TIMEOUT", "60")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("JAXCOLL_TEST_EXAMPLES", "20")),
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
settings.load_profile("seeded")


@pytest.fixture(params=["native", "lax"])
def backend(request, monkeypatch):
    monkeypatch.setenv("JAXCOLL_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True)
def no_unawaited_errors():
    with launches.checked():
        yield
