"""The machine: what it is, which cores to use, and how fast it can copy and multiply."""

import ctypes
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jaxcoll
from jaxcoll import _native
from jaxcoll._src.core import settings

SOURCES = Path(__file__).parent / "native"


def two_cores() -> list[int]:
    """Two of this process's CPUs that are not threads of one core, where it has two."""
    by_core: dict[str, int] = {}
    allowed = sorted(os.sched_getaffinity(0))
    for cpu in allowed:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return (list(by_core.values()) if len(by_core) > 1 else allowed)[:2]


def _vector_path() -> str:
    settings.load()
    return _native.vector_path()


def describe() -> dict[str, str]:
    fields = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    model = [fields.get("model name", platform.machine())]
    model += [f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields]
    flags = fields.get("flags", "").split()
    model += [flag for flag in ("avx2", "avx512f", "amx_bf16") if flag in flags]
    return {
        "processor": ", ".join(model),
        "vector path": _vector_path(),
        "cores used": f"{len(two_cores())} of {os.cpu_count()}",
        "software": f"jaxcoll {jaxcoll.__version__}, jax {importlib.metadata.version('jax')}, "
        f"Python {platform.python_version()}, {' '.join(platform.libc_ver())}",
    }


@functools.cache
def _limits() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread", "-shared", "-fPIC"]
        compiler = os.environ.get("CC", "cc").split()
        subprocess.run([*compiler, *flags, SOURCES / "limits.c", "-o", library], check=True)
        return ctypes.CDLL(library)


def uses_amx() -> bool:
    return _vector_path() == "amx"


def multiplies_pairs() -> bool:
    """Whether jaxcoll multiplies fp8 as pairs of bf16, which has a peak of its own."""
    return _vector_path() in ("avx512bf16", "amx")


def fma_peak(flops: float, cores: int = 2, pairs: bool = False) -> Callable[[], None]:
    """A function in which each core does `flops` of f32 or bf16 arithmetic in its registers."""
    of_pairs = "multiply_tiles" if uses_amx() else "multiply_pairs"
    multiply = getattr(_limits(), of_pairs if pairs else "multiply")
    multiply.restype = ctypes.c_double

    def run() -> None:
        if multiply(cores, ctypes.c_double(flops)) <= 0:
            raise AssertionError("the FMA loop computed nothing")

    return run


def reader(size: int, cores: int = 2) -> Callable[[], None]:
    """A function in which the cores together read `size` bytes."""
    each = size // cores // 64 * 64
    words, read = np.ones(cores * each // 4, np.uint32), _limits().read_all
    read.restype = ctypes.c_double

    def run() -> None:
        if read(cores, ctypes.c_void_p(words.ctypes.data), ctypes.c_size_t(each)) != words.size:
            raise AssertionError("the loop did not read every word")

    return run


def copier(size: int, cores: int = 2) -> Callable[[int], None]:
    """A function in which each core copies its own `size` bytes, a given number of times."""
    source = np.arange(cores * size // 4, dtype=np.uint32)
    target = np.zeros_like(source)

    def run(times: int) -> None:
        arrays = [ctypes.c_void_p(array.ctypes.data) for array in (target, source)]
        _limits().copy(cores, *arrays, ctypes.c_size_t(size), ctypes.c_long(times))

    run(1)
    np.testing.assert_array_equal(target, source)
    return run
