"""The CUDA back end, which is a separate extension module."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.sharding import Mesh

from jaxcoll._src.core import routes
from jaxcoll._src.core.groups import Group
from jaxcoll._src.cuda import extension, gpu_buffers, gpus, workspaces

# Until the GPU suite has passed on hardware, `auto` keeps pure ops on lax.
HAS_RUN_ON_A_GPU = False

# As in xla_ffi/cuda/state.h. Lowering must work without the module.
MAX_DEVICES = 16
MAX_DIMS = 8

_FIRST_WITH_FP8 = (8, 9)


def _no_kernel(use: routes.Use) -> str | None:
    return "it is not supported on CUDA"


def _matmul_limits(use: routes.Use) -> str | None:
    form = use.params["form"]
    if form.collective != "reduce_scatter":
        return "of the matmuls, CUDA has only that with a reduce-scatter"
    if form.partial_dtype != "float32":
        return "on CUDA, partial sums travel only in f32"
    if use.operands[0].ndim > MAX_DIMS:
        return f"on CUDA, a has at most {MAX_DIMS} dimensions"
    # The workspace depends on whether sizes are multiples of 16.
    if not all(isinstance(size, int) for x in use.operands for size in x.shape):
        return "on CUDA, the shapes must be static"
    return None


# The primitives that xla_ffi/cuda/ops does not serve in full. Any other gets a custom call.
LIMITS: dict[str, Callable[[routes.Use], str | None]] = {
    "jaxcoll_fused_matmul": _matmul_limits,
    "jaxcoll_recv": _no_kernel,
    "jaxcoll_send": _no_kernel,
}


def why_no_kernel(use: routes.Use) -> str | None:
    if use.group.size > MAX_DEVICES:
        return f"it is not supported on CUDA for more than {MAX_DEVICES} ranks"
    if use.primitive in LIMITS and (reason := LIMITS[use.primitive](use)):
        return reason
    if use.has_lax_form and use.group.backend == "auto":
        if not HAS_RUN_ON_A_GPU:
            return "the CUDA back end has not run on a GPU; JAXCOLL_BACKEND=native asks for it"
        if not extension.is_available():
            return "the CUDA module cannot be loaded; `jaxcoll info` says why"
    return None


def _require_module(op: str) -> None:
    try:
        extension.configure()
    except extension.UnavailableError as error:
        raise ValueError(f"{op} needs jaxcoll's CUDA back end, which is {error}") from error


def prepare(group: Group, mesh: Mesh) -> None:
    """Readies the module for a program that is being lowered for `mesh`."""
    # A program can be lowered for CUDA on a machine that could not run it.
    if not group.is_alone and any(map(gpus.is_gpu, mesh.local_devices)):
        _require_module(group.op)
        gpus.connect(group.op, mesh)


def workspace(
    target: str, operands: Sequence[Any], results: Sequence[Any], attributes: Any, ranks: int
) -> list[tuple[tuple[int, ...], Any]]:
    """The extra results that a custom call needs as working memory."""
    if target == "move_rows":
        return workspaces.for_rows(results)
    if target != "jaxcoll_v2_matmul":
        return []
    with gpus.lock:
        devices = list(gpus.opened)
    for device in devices:  # now, since starting cuBLASLt allocates
        extension.load_cublas()
        extension.native().start_cublas(gpus.ordinal(device))
    return workspaces.for_matmul(operands, attributes, ranks, all(map(_has_fp8, devices)))


def _has_fp8(device: Any) -> bool:
    return tuple(map(int, device.compute_capability.split("."))) >= _FIRST_WITH_FP8


def memory(mesh: Mesh) -> gpu_buffers.Memory:
    """The buffer functions of `_native`, for the GPUs of `mesh`."""
    _require_module("symmetric_zeros")
    return gpu_buffers.Memory(mesh)


def status() -> str:
    """One line for `jaxcoll info`."""
    try:
        version = extension.load().cuda_version()
        state = f"built with CUDA {version // 1000}.{version % 1000 // 10}"
    except extension.UnavailableError as error:
        state = str(error)
    if HAS_RUN_ON_A_GPU:
        return state
    return (
        f"{state}. The CUDA path is compiled and host-tested but has not run on a GPU, "
        "so pure ops use it only with JAXCOLL_BACKEND=native"
    )
