"""The share of positions at which SmolLM2-135M's likeliest token is that of the model in f32, and
its perplexity. Activations are bf16, and 8-bit weights have a scale for each output channel.
The likeliest 16 tokens are scored again with the original head, as in the timed model."""

import os
from pydoc_data.topics import topics

import numpy as np

from bench.gpt2 import quality
from bench.results import Ratio, Row
from bench.session import Session
from examples.llama import checkpoint
from examples.llama.layers import DTYPES, Fused, Layers, Plain
from examples.llama.model import Model
from examples.llama.text import Text

TARGETS = {"int8": 0.97}
PERPLEXITY_LIMIT = 0.05


def _load(session: Session) -> tuple[checkpoint.Checkpoint, list[int]] | None:
    """The checkpoint, and the tokens of a paragraph and of Python's reference.

    BENCH_LLAMA may name a folder.
    """
    if session.mode == "check":
        small = checkpoint.random(checkpoint.Config(layers=1))
        return small, np.random.default_rng(0).integers(small.config.vocabulary, size=32).tolist()
    try:
        folder = checkpoint.fetch(os.environ.get("BENCH_LLAMA", checkpoint.DEFAULT))
        text = "\n\n".join([quality.PARAGRAPH, topics["execmodel"], topics["objects"]])
        return checkpoint.load(folder), Text(folder).encode(text, as_chat=False)
    except (ImportError, OSError) as error:
        session.note(f"Llama: not measured, since it cannot be loaded ({type(error).__name__})")
        return None


def run(session: Session) -> None:
    if (loaded := _load(session)) is None:
        return
    trained, text = loaded
    count, length = session.pick((8, 256), check=(2, 15))
    windows = np.reshape(text[: count * (length + 1)], (count, length + 1))

    def predict(layers: Layers) -> tuple[np.ndarray, float]:
        model, likeliest, losses = Model(trained, layers, 2), [], []
        for window in windows:
            logits, _ = model(window[:-1], model.empty_cache(length), 0, last=length)
            likeliest.append(logits.argmax(1))
            logits = logits - logits.max(1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(1)) - logits[range(length), window[1:]])
        return np.concatenate(likeliest), float(np.exp(np.mean(losses)))

    wanted, wanted_perplexity = predict(Plain())
    for name in session.pick(list(DTYPES), check=["int8"]):
        got, perplexity = predict(Fused(DTYPES[name]))
        if not abs(perplexity / wanted_perplexity - 1) <= PERPLEXITY_LIMIT:
            raise AssertionError(f"{name}'s perplexity is {perplexity}, not {wanted_perplexity}")
        percent = float(100 * np.mean(got == wanted))
        values = {"perplexity": perplexity, "in f32": wanted_perplexity, "same, in %": percent}
        ratio = Ratio("same top token", percent / 100, TARGETS.get(name))
        case = {"weights": name, "tokens": len(got)}
        session.record(Row("llama-accuracy", case, values, [ratio], ""))
