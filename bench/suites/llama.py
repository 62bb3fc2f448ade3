"""A Llama of SmolLM2-135M's sizes at batch 1, with random 8-bit weights on two devices. The best
JAX is the fastest of the same model in f32 and bf16; reading is one pass over as many bytes as the
8-bit weights have."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import machine, plain
from bench.gpt2 import quality
from bench.results import Ratio, Row
from bench.session import Session
from examples.llama import checkpoint
from examples.llama.layers import DTYPES, Fused, Plain
from examples.llama.model import Model

SMOL = checkpoint.Config(49152, 576, 1536, layers=30, heads=9, kv_heads=3, head_size=64)
ROOM_TO_ANSWER = 64

# The layers and the devices. Of the eight such forms, these have won a prefill or a decode, or come
# near it.
PLAIN = {
    "f32": (Plain(jnp.float32), 1),
    "bf16, (N, K)": (Plain(jnp.bfloat16), 1),
    "bf16, (K, N)": (Plain(jnp.bfloat16, inputs_first=True), 1),
    "bf16, (N, K), 2 devices": (Plain(jnp.bfloat16), 2),
    "bf16, (K, N), 2 devices": (Plain(jnp.bfloat16, inputs_first=True), 2),
}


def _steps(model: Model, prompt: list[int], following: int) -> dict[str, Callable[[], Any]]:
    """Each can be repeated. The decode sees the cache that the prefill left."""
    cache = model.empty_cache(len(prompt) + ROOM_TO_ANSWER)

    def step(tokens: list[int], start: int) -> np.ndarray:
        nonlocal cache
        logits, cache = model(tokens, cache, start)
        return logits

    return {"prefill": lambda: step(prompt, 0), "decode": lambda: step([following], len(prompt))}


def run(session: Session) -> None:
    config = session.pick(SMOL, check=checkpoint.Config(layers=1))
    weights, length = checkpoint.random(config), session.pick(128, check=8)
    text = np.random.default_rng(0).integers(config.vocabulary, size=length + 1).tolist()
    usual = {
        name: Model(weights, *how)
        for name, how in list(PLAIN.items())[: session.pick(None, check=1)]
    }
    ours = {name: Model(weights, Fused(DTYPES[name]), 2) for name in ("int8", "fp8")}
    steps = {name: _steps(m, text[:length], text[length]) for name, m in (usual | ours).items()}
    has_amx = machine.describe()["vector path"] == "amx"

    for phase, tokens, target in ("prefill", length, 1.2 if has_amx else 1), ("decode", 1, 2.5):
        calls = {name: both[phase] for name, both in steps.items()}
        logits = {name: call() for name, call in calls.items()}
        for name, got in logits.items():
            quality.check_logits(f"{name}'s {phase}", got, logits[next(iter(usual))])
        best = plain.fastest({name: calls[name] for name in usual}, session.compare)
        peers = {"best JAX": calls[best]}
        if phase == "decode":
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(ours["int8"].weights))
            peers["reading"] = machine.reader(size)
        times = session.compare({name: calls[name] for name in ours} | peers)
        for name in ours:
            shown = {"jaxcoll": times[name]} | {peer: times[peer] for peer in peers}
            ratios = [
                Ratio(f"vs {peer}", times.speedup(name, over=peer), goal)
                for peer, goal in zip(peers, (target, 0.5), strict=False)
            ]
            case = {"phase": phase, "tokens": tokens, "weights": name, "best JAX is": best}
            speeds = {who: tokens / timing.median for who, timing in shown.items()}
            spreads = {who: timing.spread for who, timing in shown.items()}
            session.record(Row("llama-speed", case, speeds, ratios, "tokens/s", spreads))
