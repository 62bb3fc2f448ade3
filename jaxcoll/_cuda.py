"""The CUDA back end, which is a separate extension module."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.sharding import Mesh

from jaxcoll._group import Group

# Until the GPU suite has passed on hardware, `auto` keeps pure ops on lax.
HAS_RUN_ON_A_GPU = False


def has_kernel(primitive: str, operands: Sequence[ShapedArray], params: Mapping[str, Any]) -> bool:
    """Whether the back end can run this primitive with these operands."""
    return False


def prepare(group: Group, mesh: Mesh) -> None:
    """Readies the module for a program that is being lowered for `mesh`."""


def workspace(
    target: str, operands: Sequence[Any], results: Sequence[Any], params: Sequence[int], ranks: int
) -> list[tuple[tuple[int, ...], Any]]:
    """The extra results that a custom call needs as working memory."""
    return []


def memory(mesh: Mesh) -> Any:
    """The buffer functions of `_native`, for the GPUs of `mesh`."""
    raise ValueError("symmetric_zeros: there is no symmetric memory on CUDA")


def status() -> str:
    """One line for `jaxcoll info`."""
    return "not built"
