"""GPT-2 (124M) with a KV cache on the fused fp8 ops, against the same model in plain JAX.

All linear layers of its blocks are tensor-parallel in e4m3fn, with a scale for each token and each
output column, and the output head is f16. Prefill takes 64 tokens of each sequence, and decode is
the next step. The plain-JAX models differ only in their linear layers. "Tuned fp8" does jaxcoll's
arithmetic with dots in f32 or in bf16. The one-device model uses both cores.
"""

import os

import jax
import numpy as np

from bench import machine, ranks
from bench.gpt2 import quality, weights
from bench.gpt2.linears import Fused, Tuned
from bench.gpt2.model import Model, Step
from bench.results import Ratio, Row
from bench.session import Session

TARGETS = {"decode": (1.5, 1.5), "prefill": (0.95, 1.2)}  # without AMX and with it
REFERENCE = "usual f32, one device"


def load(session: Session) -> tuple[weights.Weights, list[int]] | None:
    """The weights and the paragraph's tokens. BENCH_GPT2 may name a folder."""
    if session.mode == "check":
        small = weights.random(layers=1)
        return small, np.random.default_rng(0).integers(small.vocabulary, size=64).tolist()
    try:
        trained, tokenizer = weights.load(os.environ.get("BENCH_GPT2", weights.REPOSITORY))
    except (ImportError, OSError) as error:
        session.note(f"GPT-2: not measured, since it cannot be loaded ({type(error).__name__})")
        return None
    return trained, list(tokenizer.encode(quality.PARAGRAPH).ids)


def _measure(session: Session, phase: str, tokens: np.ndarray, calls: dict[str, Step]) -> None:
    logits = {name: call() for name, call in calls.items()}
    for name, got in logits.items():
        quality.check_logits(f"{name}'s {phase}", got, logits[REFERENCE])
    times = session.compare(calls)
    speeds = {name: tokens.size / timing.median for name, timing in times.items()}
    best = max(speed for name, speed in speeds.items() if name != "jaxcoll")
    target = TARGETS[phase][machine.uses_amx()]
    ratios = [Ratio("vs best JAX", speeds["jaxcoll"] / best, target)]
    spreads = {name: timing.spread for name, timing in times.items()}
    case = {"phase": phase, "batch": len(tokens)}
    session.record(Row("gpt2-speed", case, speeds, ratios, "tokens/s", spreads))


def run(session: Session) -> None:
    if (loaded := load(session)) is None:
        return
    trained, text = loaded
    mesh = ranks.line(2)
    layers = {
        "jaxcoll": Fused(),
        "tuned fp8": Tuned(is_fp8=True),
        "tuned fp8, in bf16": Tuned(is_fp8=True, in_bf16=True),
        "tuned f32": Tuned(is_fp8=False),
    }
    models = {name: Model(trained, linears, mesh) for name, linears in layers.items()}
    models[REFERENCE] = quality.reference(trained)

    length = session.pick(64, check=4)
    batches = session.pick([2, 4, 8], quick=[2, 8], check=[2])
    tokens = np.array([text[length // 4 * i :][: length + 1] for i in range(max(batches))])
    prompts = tokens[:, :-1]
    caches = {name: model.empty_cache(len(tokens), 2 * length) for name, model in models.items()}
    steps = {name: Step(model, caches[name], prompts, 0) for name, model in models.items()}
    _measure(session, "prefill", prompts, steps)
    filled = {name: jax.device_get(step.cache) for name, step in steps.items()}
    for batch in batches:
        following, decoders = tokens[:batch, -1:], {}
        for name, model in models.items():
            cache = model.place([(keys[:batch], values[:batch]) for keys, values in filled[name]])
            decoders[name] = Step(model, cache, following, length)
        _measure(session, "decode", following, decoders)
