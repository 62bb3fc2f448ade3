"""Finds and loads the CUDA extension module and cuBLASLt."""

import functools
import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

import jax

from jaxcoll._src.core import settings

NAME = "jaxcoll._cuda_native"
INSTALL = "pip install . -C cmake.define.JAXCOLL_CUDA=ON"
_CUBLAS = "libcublasLt.so.13"


class UnavailableError(ValueError):
    """The module cannot be used. The text says why, and what to do."""


def load() -> Any:
    if importlib.util.find_spec(NAME) is None:
        raise UnavailableError(f"not built. Build it from the source with `{INSTALL}`")
    try:
        module = importlib.import_module(NAME)
    except ImportError as error:
        raise UnavailableError(f"built, but it fails to load: {error}") from error
    # Before that, a pass that edits a program for a GPU undoes its donations.
    if jax.__version_info__ < (0, 11):
        raise UnavailableError(f"built, but needs JAX 0.11 or later, and this is {jax.__version__}")
    return module


def is_available() -> bool:
    try:
        load()
    except UnavailableError:
        return False
    return True


@functools.cache
def native() -> Any:
    """The module, with its handlers registered."""
    module = load()
    for name, handler in (module.targets() | module.pass_targets()).items():
        # Only a launch's first call, since XLA initializes each call again for every launch.
        stages = ["instantiate", "execute"] + ["initialize"] * (name == "jaxcoll_begin")
        jax.ffi.register_ffi_target(name, dict.fromkeys(stages, handler), "CUDA")
    module.set_cublas_path(cublas_path())
    return module


def configure() -> Any:
    """The module, once it has the settings of the environment."""
    errors = os.environ.get("JAXCOLL_CUDA_ERRORS", "").strip() or "immediate"
    if errors not in ("immediate", "deferred"):
        raise ValueError(
            f"jaxcoll: JAXCOLL_CUDA_ERRORS={errors!r} is not one of immediate, deferred"
        )
    native().configure(settings.load().timeout, errors == "deferred")
    return native()


def cublas_path() -> str:
    """NVIDIA's wheel, which JAX prefers too; failing that, a name for the system to find."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        if (path := Path(folder, "cu13", "lib", _CUBLAS)).exists():
            return str(path)
    return _CUBLAS
