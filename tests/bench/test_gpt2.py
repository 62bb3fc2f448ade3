"""GPT-2's code on small random weights, against a NumPy model without a cache."""

import functools

import numpy as np
import pytest

from bench import ranks
from bench.gpt2 import quality, weights
from bench.gpt2.linears import Fused, Plain, Tuned
from bench.gpt2.model import Model

WEIGHTS = weights.random(layers=2)
TOKENS = np.random.default_rng(1).integers(WEIGHTS.vocabulary, size=(5, 15))
LINEARS = {"plain": Plain(), "f32": Tuned(False), "fp8": Tuned(True), "fused": Fused()}


@functools.cache
def model(name, devices):
    return Model(WEIGHTS, LINEARS[name], ranks.line(devices))


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def numpy_logits(tokens):
    def norm(x, name):
        gain, bias = WEIGHTS.pair(name)
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * gain + bias

    def linear(x, name):
        w, bias = WEIGHTS.pair(name)
        return x @ w + bias

    words = WEIGHTS.arrays["wte.weight"].astype(np.float64)
    x = words[tokens] + WEIGHTS.arrays["wpe.weight"][: len(tokens)]
    future = np.triu(np.full((len(x), len(x)), -np.inf), 1)
    for block in (f"h.{layer}" for layer in range(WEIGHTS.layers)):
        qkv = np.split(linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3, axis=1)
        heads = zip(*(np.split(part, WEIGHTS.heads, axis=1) for part in qkv), strict=True)
        mixed = [softmax(q @ k.T / np.sqrt(q.shape[1]) + future) @ v for q, k, v in heads]
        x = x + linear(np.hstack(mixed), f"{block}.attn.c_proj")
        h = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ words.T


WANTED = np.stack([numpy_logits(row) for row in TOKENS])


def prefill_and_decode(model, batch):
    logits, cache = model(model.empty_cache(batch, 16), TOKENS[:batch, :13], 0)
    steps = [logits]
    for position in 13, 14:
        logits, cache = model(cache, TOKENS[:batch, position, None], position)
        steps.append(logits)
    return np.stack(steps, axis=1)


@pytest.mark.parametrize(
    ("name", "devices", "batch", "tolerance"),
    [
        ("plain", 1, 2, 1e-5),
        ("f32", 2, 5, 1e-5),
        ("fp8", 2, 5, 0.08),
        ("fused", 2, 5, 0.08),
        ("fused", 4, 1, 0.08),
    ],
)
def test_cached_logits_match_numpy(name, devices, batch, tolerance):
    got = prefill_and_decode(model(name, devices), batch)
    ranks.check(name, got, WANTED[:batch, 12:], tolerance)


def test_the_plain_fp8_model_does_the_same_arithmetic_as_the_fused():
    fused, plain = (prefill_and_decode(model(name, 2), 5) for name in ("fused", "fp8"))
    # The median, since a sum in another order can tip a rounding to fp8 in some sequence.
    assert np.median(np.abs(fused - plain)) < 1e-4


def test_perplexity():
    likelihoods = softmax(WANTED[0])[np.arange(14), TOKENS[0, 1:]]
    wanted = np.exp(-np.log(likelihoods).mean())
    assert model("plain", 1).perplexity(TOKENS[0].tolist()) == pytest.approx(wanted, rel=1e-4)


def test_generation_takes_the_likeliest_tokens():
    text = TOKENS[0, :5].tolist()
    generated = list(model("plain", 1).generate(text, 4))
    for _ in range(4):
        text.append(numpy_logits(text)[-1].argmax())
    assert generated == text[5:]


def test_the_benchmarks_check_notices_another_position():
    quality.check_logits("itself", WANTED[:, 3], WANTED[:, 3])
    with pytest.raises(AssertionError, match="diverges"):
        quality.check_logits("a neighbour", WANTED[:, 4], WANTED[:, 3])


def test_limits_are_named():
    with pytest.raises(ValueError, match="3 devices cannot share 4 attention heads"):
        model("plain", 3)
    small = model("plain", 1)
    with pytest.raises(ValueError, match="limit of 1024"):
        small.empty_cache(1, 1025)
    with pytest.raises(ValueError, match="no room for 9"):
        small(small.empty_cache(1, 8), TOKENS[:1, :2], 7)
