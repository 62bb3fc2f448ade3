"""The model. The ranks split the attention heads, the hidden units and the vocabulary."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from bench import ranks
from bench.gpt2.linears import Linears
from bench.gpt2.weights import Weights

# Keys and values of each layer: (batch, heads, positions, width of a head). They are separate
# arrays, as are the layers' weights, since XLA would copy each slice of a stack.
Cache = list[tuple[jax.Array, jax.Array]]

_BY_HEAD = jax.P(None, ranks.AXIS)
_VOCABULARY_TILE = 128


def _pad_rows(x: Any, multiple: int) -> Any:
    padding = [(0, -len(x) % multiple), (0, 0)]
    return np.pad(x, padding) if isinstance(x, np.ndarray) else jnp.pad(x, padding)


def _shard(weights: Weights, linears: Linears, rank: int, size: int) -> dict[str, Any]:
    def columns(name: str, groups: int = 1) -> tuple[Any, np.ndarray]:
        w, bias = (
            x.reshape(*x.shape[:-1], groups, size, -1)[..., rank, :].reshape(*x.shape[:-1], -1)
            for x in weights.pair(name)
        )
        return linears.store(w), bias

    def rows(name: str) -> tuple[Any, np.ndarray]:
        w, bias = weights.pair(name)
        return linears.store(np.split(w, size)[rank]), bias

    blocks = [
        {
            "norm 1": weights.pair(f"h.{layer}.ln_1"),
            "qkv": columns(f"h.{layer}.attn.c_attn", groups=3),
            "mix": rows(f"h.{layer}.attn.c_proj"),
            "norm 2": weights.pair(f"h.{layer}.ln_2"),
            "up": columns(f"h.{layer}.mlp.c_fc"),
            "down": rows(f"h.{layer}.mlp.c_proj"),
        }
        for layer in range(weights.layers)
    ]
    words = weights.arrays["wte.weight"]
    return {
        "words": words,
        "places": weights.arrays["wpe.weight"],
        "blocks": blocks,
        "norm": weights.pair("ln_f"),
        "head": linears.store_head(
            np.split(_pad_rows(words, size * _VOCABULARY_TILE), size)[rank].T
        ),
    }


def _normalize(x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    x -= x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain + bias


def _attend(qkv: jax.Array, cache: Any, start: jax.Array, length: int) -> tuple[jax.Array, Any]:
    batch, heads, positions, width = cache[0].shape
    qkv = qkv[: batch * length].reshape(batch, length, 3, heads, width)
    query, *new = qkv.transpose(2, 0, 3, 1, 4)
    keys, values = map(partial(lax.dynamic_update_slice_in_dim, axis=2), cache, new, [start] * 2)
    scores = jnp.einsum("bhtd,bhsd->bhts", query * width**-0.5, keys)
    is_visible = jnp.arange(positions) <= start + jnp.arange(length)[:, None]
    mixed = jnp.einsum("bhts,bhsd->bthd", jax.nn.softmax(scores, where=is_visible), values)
    return mixed.reshape(batch * length, -1), (keys, values)


def _forward(
    linears: Linears, every: bool, params: Any, cache: Cache, tokens: jax.Array, start: jax.Array
) -> tuple[jax.Array, Cache]:
    batch, length = tokens.shape
    pad = partial(_pad_rows, multiple=lax.axis_size(ranks.AXIS))
    x = params["words"][tokens] + lax.dynamic_slice_in_dim(params["places"], start, length)
    x = linears.scatter(pad(x.reshape(batch * length, -1)))
    updated = []
    for block, past in zip(params["blocks"], cache, strict=True):
        qkv = linears.columns(_normalize(x, *block["norm 1"]), *block["qkv"])
        mixed, present = _attend(qkv, past, start, length)
        x += linears.rows(pad(mixed), *block["mix"])
        hidden = jax.nn.gelu(linears.columns(_normalize(x, *block["norm 2"]), *block["up"]))
        x += linears.rows(hidden, *block["down"])
        updated.append(present)
    if length > 1 and not every:
        x = linears.scatter(pad(linears.gather(x)[length - 1 : batch * length : length]))
    logits = linears.head(_normalize(x, *params["norm"]), params["head"])
    return logits[: batch * length if every else batch], updated


class Model:
    def __init__(self, weights: Weights, linears: Linears, mesh: Mesh) -> None:
        if weights.heads % mesh.size:
            raise ValueError(f"{mesh.size} devices cannot share {weights.heads} attention heads")
        self.weights, self.mesh = weights, mesh
        shards = [_shard(weights, linears, rank, mesh.size) for rank in range(mesh.size)]
        self._params = jax.tree.map(lambda *parts: ranks.distribute(parts, mesh), *shards)
        specs = {"in_specs": (ranks.SPLIT, _BY_HEAD, jax.P(), jax.P()), "out_specs": _BY_HEAD}
        self._programs: dict[bool, Callable[..., Any]] = {
            every: jax.jit(
                jax.shard_map(
                    partial(_forward, linears, every), mesh=mesh, check_vma=False, **specs
                ),
                donate_argnums=1,
            )
            for every in (False, True)
        }

    def place(self, cache: Any) -> Cache:
        """Copies a cache of NumPy arrays to the devices."""
        return jax.device_put(cache, NamedSharding(self.mesh, _BY_HEAD), may_alias=False)

    def empty_cache(self, batch: int, positions: int) -> Cache:
        w = self.weights
        if positions > w.positions:
            raise ValueError(f"{positions} tokens are over the model's limit of {w.positions}")
        shape = (batch, w.heads, positions, w.width // w.heads)
        return self.place([(np.zeros(shape, np.float32),) * 2] * w.layers)

    def __call__(
        self, cache: Cache, tokens: Any, start: int, every: bool = False
    ) -> tuple[np.ndarray, Cache]:
        """Feeds `tokens (batch, length)` from position `start` on, and updates the cache in place.

        Returns a row of logits for the last token of each sequence, or for `every` token.
        """
        tokens = np.asarray(tokens, np.int32)
        if start + tokens.shape[1] > cache[0][0].shape[2]:
            raise ValueError(f"the cache has no room for {start + tokens.shape[1]} positions")
        logits, cache = self._programs[every](self._params, cache, tokens, np.int32(start))
        return np.asarray(logits)[:, : self.weights.vocabulary], cache

    def perplexity(self, tokens: Sequence[int]) -> float:
        logits, _ = self(self.empty_cache(1, len(tokens)), [tokens], 0, every=True)
        likelihoods = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(tokens) - 1), tokens[1:]]
        return float(np.exp(-likelihoods.mean()))

    def generate(self, prompt: Sequence[int], count: int, top_k: int = 1) -> Iterator[int]:
        """Samples each token from the `top_k` likeliest, with a fixed seed."""
        rng, cache = np.random.default_rng(0), self.empty_cache(1, len(prompt) + count)
        start, fed = 0, list(prompt)
        for _ in range(count):
            (logits,), cache = self(cache, [fed], start)
            best = np.argsort(logits)[-top_k:]
            token = int(best[np.argmax(logits[best] + rng.gumbel(size=len(best)))])
            start, fed = start + len(fed), [token]
            yield token


@dataclass
class Step:
    """Feeds the same tokens at the same position on every call, for timing."""

    model: Model
    cache: Cache
    tokens: Any
    start: int

    def __call__(self) -> np.ndarray:
        logits, self.cache = self.model(self.cache, self.tokens, self.start)
        return logits
