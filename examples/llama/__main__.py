"""Answers a prompt with a Llama checkpoint. The answer goes to stdout, and all else to stderr."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np

from examples import devices
from examples.llama import checkpoint
from examples.llama.layers import DTYPES, Fused
from examples.llama.model import Model
from examples.llama.text import Text
from jaxcoll import Quantized


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.llama", description=__doc__)
    add = parser.add_argument
    add("prompt")
    add("--model", default=checkpoint.DEFAULT, help="a folder or a Hugging Face repository")
    add("--weights", choices=DTYPES, help="default: the checkpoint's 8-bit type, or else int8")
    add("--devices", type=devices.count, default=1, help="to split each layer over")
    add("--tokens", type=devices.count, default=200, help="the most to generate")
    add("--temperature", type=float, default=0, help="default: 0, which takes the likeliest token")
    add("--seed", type=int, default=0)
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    return parser


def generate(
    model: Model, prompt: Sequence[int], count: int, temperature: float = 0, seed: int = 0
) -> Iterator[tuple[int, float]]:
    """Yields each token, and the seconds that it took. Compiling is not counted."""
    cache, rng = model.empty_cache(len(prompt) + count), np.random.default_rng(seed)
    for tokens in prompt[:1], prompt:
        _, cache = model(tokens, cache, 0)
    tokens, position = prompt, 0
    for _ in range(count):
        began = time.perf_counter()
        (logits,), cache = model(tokens, cache, position)
        if temperature > 0:
            logits = logits / temperature + rng.gumbel(size=logits.shape)
        tokens, position = [int(logits.argmax())], position + len(tokens)
        yield tokens[0], time.perf_counter() - began


def _answer(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    folder = checkpoint.fetch(options.model)
    loaded, text = checkpoint.load(folder), Text(folder)
    if not (prompt := text.encode(options.prompt, as_chat=not options.raw)):
        raise ValueError("the prompt is empty")
    count = min(options.tokens, loaded.config.positions - len(prompt))
    if count < 1:
        raise ValueError(f"the prompt's {len(prompt)} tokens leave this model no room to answer")
    stored = (w.dtype for w in loaded.weights.values() if isinstance(w, Quantized))
    dtype = DTYPES[options.weights] if options.weights else next(stored, jnp.int8)
    model = Model(
        loaded, Fused(dtype), options.devices, partial(tqdm, desc="loading", unit="layer")
    )
    del loaded

    print("compiling", file=sys.stderr)
    stream, seconds = text.tokenizer.decode_stream(), []
    for token, taken in generate(model, prompt, count, options.temperature, options.seed):
        seconds.append(taken)
        if token in text.stops:
            break
        print(stream.step(token) or "", end="", flush=True)
    print(flush=True)
    speeds = f"prompt: {len(prompt)} tokens, {len(prompt) / seconds[0]:.0f} tokens/s"
    if steps := seconds[1:]:
        speeds += f"; answer: {len(seconds)} tokens, {len(steps) / sum(steps):.1f} tokens/s"
    print(f"{np.dtype(dtype)} weights; {speeds}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not options.temperature >= 0:
        parser.error("--temperature must be at least 0")
    devices.require(parser, options.devices)
    try:
        _answer(options)
    except ImportError as error:
        sys.exit(f"{error}. Install the example's packages: pip install '.[llama]'")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
