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
        return importlib.import_module(NAME)
    except ImportError as error:
        raise UnavailableError(f"built, but it fails to load: {error}") from error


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
    for name, handler in module.targets().items():
        stages = dict.fromkeys(("instantiate", "initialize", "execute"), handler)
        jax.ffi.register_ffi_target(name, stages, "CUDA")
    return module


def configure() -> None:
    """Passes the environment on to the module."""
    errors = os.environ.get("JAXCOLL_CUDA_ERRORS", "").strip() or "immediate"
    if errors not in ("immediate", "deferred"):
        raise ValueError(
            f"jaxcoll: JAXCOLL_CUDA_ERRORS={errors!r} is not one of immediate, deferred"
        )
    native().configure(settings.load().timeout, errors == "deferred")


def cublas_path() -> str:
    """NVIDIA's wheel, which JAX prefers too; failing that, a name for the system to find."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        if (path := Path(folder, "cu13", "lib", _CUBLAS)).exists():
            return str(path)
    return _CUBLAS


@functools.cache
def load_cublas() -> None:
    try:
        native().load_cublas(cublas_path())
    except RuntimeError as error:
        raise ValueError(
            f"jaxcoll: the fused matmuls need cuBLASLt 13 ({error}). "
            "Install nvidia-cublas, or use JAXCOLL_BACKEND=lax"
        ) from None
