"""The CUDA back end, which is a separate extension module."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.sharding import Mesh

from jaxcoll._src.core.groups import Group
from jaxcoll._src.cuda import extension, gpu_buffers, gpus, workspaces

# Until the GPU suite has passed on hardware, `auto` keeps pure ops on lax.
HAS_RUN_ON_A_GPU = False

# As in xla_ffi/cuda/state.h. Lowering must work without the module.
MAX_DEVICES = 16
MAX_DIMS = 8

_FIRST_WITH_FP8 = (8, 9)
_ONE_SIDED = {"put", "get", "fetch_add", "signal", "wait", "barrier"}
_PURE = {
    "all_gather",
    "all_to_all",
    "broadcast",
    "check",
    "fused_matmul",
    "move_rows",
    "pmax_or_pmin",
    "ppermute",
    "psum",
    "psum_scatter",
}


def has_kernel(primitive: str, operands: Sequence[ShapedArray], params: Mapping[str, Any]) -> bool:
    """Whether the back end can run this primitive with these operands."""
    name, group = primitive.removeprefix("jaxcoll_"), params["group"]
    if group.size > MAX_DEVICES or name not in _ONE_SIDED | _PURE:
        return False
    if name in _PURE and group.backend == "auto" and not extension.is_available():
        return False
    if name != "fused_matmul":
        return True
    # The workspace depends on whether sizes are multiples of 16.
    is_static = all(isinstance(size, int) for x in operands for size in x.shape)
    return is_static and operands[0].ndim <= MAX_DIMS and not params["form"].gathers


def _require_module(op: str) -> None:
    try:
        extension.configure()
    except extension.UnavailableError as error:
        raise ValueError(f"{op} needs jaxcoll's CUDA back end, which is {error}") from error


def prepare(group: Group, mesh: Mesh) -> None:
    """Readies the module for a program that is being lowered for `mesh`."""
    # A program can be lowered for CUDA on a machine that could not run it.
    if any(map(gpus.is_gpu, mesh.local_devices)):
        _require_module(group.op)
        gpus.connect(group.op, mesh)


def workspace(
    target: str, operands: Sequence[Any], results: Sequence[Any], params: Sequence[int], ranks: int
) -> list[tuple[tuple[int, ...], Any]]:
    """The extra results that a custom call needs as working memory."""
    if target == "move_rows":
        return workspaces.for_rows(results)
    if target != "matmul_reduce_scatter":
        return []
    with gpus.lock:
        devices = list(gpus.opened)
    for device in devices:  # now, since starting cuBLASLt allocates
        extension.load_cublas()
        extension.native().start_cublas(gpus.ordinal(device))
    return workspaces.for_matmul(operands, params, ranks, all(map(_has_fp8, devices)))


def _has_fp8(device: Any) -> bool:
    return tuple(map(int, device.compute_capability.split("."))) >= _FIRST_WITH_FP8


def memory(mesh: Mesh) -> gpu_buffers.Memory:
    """The buffer functions of `_native`, for the GPUs of `mesh`."""
    _require_module("symmetric_zeros")
    return gpu_buffers.Memory(mesh)


def status() -> str:
    """One line for `jaxcoll info`."""
    try:
        version = extension.load().CUDA_VERSION
        state = f"built with CUDA {version // 1000}.{version % 1000 // 10}"
    except extension.UnavailableError as error:
        state = str(error)
    if HAS_RUN_ON_A_GPU:
        return state
    return (
        f"{state}. The CUDA path is compiled and host-tested but has not run on a GPU, "
        "so pure ops use it only with JAXCOLL_BACKEND=native"
    )
