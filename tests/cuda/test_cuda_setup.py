"""What a user is told when the CUDA module, or a GPU, is not there."""

import importlib
import importlib.machinery
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcoll
from jaxcoll._src.cuda import backend as cuda
from jaxcoll._src.cuda import extension, gpus

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The only place where the module is looked for."""
    monkeypatch.setattr(extension, "NAME", "stand_in_for_cuda_native")
    monkeypatch.syspath_prepend(tmp_path)
    extension.native.cache_clear()
    return tmp_path


def break_module(folder):
    suffix = importlib.machinery.EXTENSION_SUFFIXES[0]
    (folder / f"{extension.NAME}{suffix}").write_bytes(b"not a library" * 100)
    importlib.invalidate_caches()


def test_missing_and_broken_modules_differ(folder):
    assert cuda.status().startswith("not built. Build it from the source with `pip install . -C")
    break_module(folder)
    assert cuda.status().startswith("built, but it fails to load: ")
    assert "invalid ELF header" in cuda.status()


def test_an_old_jax_is_named(folder, monkeypatch):
    (folder / f"{extension.NAME}.py").touch()
    importlib.invalidate_caches()
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert cuda.status().startswith("built, but needs JAX 0.11 or later")
    del sys.modules[extension.NAME]


def test_status_says_that_no_gpu_has_run_it():
    assert "compiled and host-tested but has not run on a GPU" in cuda.status()


@pytest.mark.parametrize(("is_broken", "reason"), [(False, "not built"), (True, "built, but")])
def test_an_op_on_a_gpu_gives_the_reason(is_broken, reason, folder, monkeypatch):
    monkeypatch.setenv("JAXCOLL_BACKEND", "native")
    monkeypatch.setattr(gpus, "all_gpus", jax.devices)
    if is_broken:
        break_module(folder)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "x")
    total = jax.shard_map(
        lambda x: jaxcoll.psum(x, "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()
    )
    with pytest.raises(ValueError, match=f"psum needs jaxcoll's CUDA back end, which is {reason}"):
        jax.jit(total).trace(np.ones(2)).lower(lowering_platforms=("cuda",))


def test_a_wrong_error_mode_is_refused(monkeypatch):
    monkeypatch.setenv("JAXCOLL_CUDA_ERRORS", "never")
    with pytest.raises(ValueError, match="JAXCOLL_CUDA_ERRORS='never' is not one of"):
        extension.configure()


def test_the_benchmark_runs_every_row():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-m", "bench.gpu", "--check"]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=120)
    rows = [line.split()[0] for line in output.splitlines()[1:]]
    matmuls = ["fp8"] * 3
    assert rows == [*matmuls, "put", "all_gather", "psum_scatter", "psum", "all_to_all", *matmuls]
