"""Arranges a checkpoint's weights for tensor parallelism, and puts them on the devices.

Matrices with the same input become one. Heads, hidden units and the vocabulary are padded with
zeros, so that any number of devices divides them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from examples.llama.checkpoint import Checkpoint, Weight
from examples.llama.layers import Layers, as_floats
from jaxcoll import Quantized


class Block(NamedTuple):
    attention_norm: Any
    qkv: Any  # for each key: its queries, then the key, then the value
    out: Any
    mlp_norm: Any
    gate_up: Any  # for each device: its gates, then its ups
    down: Any


class Weights(NamedTuple):
    blocks: list[Block]
    norm: Any
    head: Any


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def place(
    checkpoint: Checkpoint,
    layers: Layers,
    mesh: Mesh,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Weights:
    config, stored = checkpoint.config, checkpoint.weights
    keys, hidden = round_up(config.kv_heads, mesh.size), round_up(config.hidden, mesh.size)
    heads = keys * config.heads // config.kv_heads

    def whole(name: str) -> jax.Array:
        return jax.device_put(as_floats(stored[name], np.float32), NamedSharding(mesh, jax.P()))

    def by_outputs(names: Sequence[str], rows: Sequence[int], groups: int) -> Any:
        parts = [layers.convert(stored[name]) for name in names]
        return layers.place(_interleave(parts, rows, groups), mesh, by_outputs=True)

    def by_inputs(name: str, columns: int) -> Any:
        return layers.place(_widen(layers.convert(stored[name]), columns), mesh, by_outputs=False)

    def block(at: str) -> Block:
        qkv_rows = [count * config.head_size for count in (heads, keys, keys)]
        return Block(
            whole(f"{at}.input_layernorm"),
            by_outputs([f"{at}.self_attn.{name}_proj" for name in "qkv"], qkv_rows, keys),
            by_inputs(f"{at}.self_attn.o_proj", heads * config.head_size),
            whole(f"{at}.post_attention_layernorm"),
            by_outputs([f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"], [hidden] * 2, mesh.size),
            by_inputs(f"{at}.mlp.down_proj", hidden),
        )

    blocks = [block(f"model.layers.{i}") for i in progress(range(config.layers))]
    head = by_outputs([config.head], [round_up(config.vocabulary, mesh.size)], 1)
    return Weights(blocks, whole("model.norm"), head)


def _padded(x: Any, rows: int, columns: int) -> np.ndarray:
    padded = np.zeros((rows, columns), x.dtype)
    padded[: x.shape[0], : x.shape[1]] = x
    return padded


def _scales_by_row(w: Quantized) -> np.ndarray:
    rows = w.shape[0]
    return np.repeat(np.asarray(w.scale, np.float32), w.block[0] or rows, axis=0)[:rows]


def _interleave(parts: Sequence[Weight], rows: Sequence[int], groups: int) -> Weight:
    """Pads each part to its `rows`, cuts it into `groups`, and takes one of each in turn."""

    def join(arrays: Sequence[Any]) -> np.ndarray:
        width = arrays[0].shape[1]
        padded = [_padded(x, count, width) for x, count in zip(arrays, rows, strict=True)]
        return np.concatenate([x.reshape(groups, -1, width) for x in padded], 1).reshape(-1, width)

    if not isinstance(parts[0], Quantized):
        return join(parts)
    # Some parts may have blocks along their rows, and others a single scale.
    block = next((w.block[1] for w in parts if w.scale.shape[1] > 1), None)
    count = max(w.scale.shape[1] for w in parts)
    scales = [np.broadcast_to(_scales_by_row(w), (w.shape[0], count)) for w in parts]
    return Quantized(join([w.values for w in parts]), join(scales), (1, block))


def _widen(w: Weight, columns: int) -> Weight:
    if not isinstance(w, Quantized):
        return _padded(w, len(w), columns)
    rows, block = w.shape[0], w.block[1]
    scale = _padded(_scales_by_row(w), rows, -(-columns // (block or columns)))
    return Quantized(_padded(w.values, rows, columns), scale, (1, block))
