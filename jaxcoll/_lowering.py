"""Stored programs name their effect by this path."""

from jaxcoll._src.core.lowering import SharedMemoryEffect

__all__ = ["SharedMemoryEffect"]
