"""Generates text with GPT-2 in fp8 on jaxcoll's fused ops, and checks its perplexity."""

import argparse
import sys

import jax

from bench import ranks
from bench.gpt2 import quality, weights
from bench.gpt2.linears import Fused
from bench.gpt2.model import Model


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpt2", description=__doc__)
    add = parser.add_argument
    add("--model", default=weights.REPOSITORY, help="a folder, or a repository of the hub")
    add("--devices", type=_positive, nargs="+", default=[2, 4], help="default: 2 4")
    add("--prompt", default="The best way to learn a new language is")
    add("--tokens", type=_positive, default=40, help="how many to generate")
    add("--top-k", type=_positive, default=10, help="1 always takes the likeliest token")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(options.devices))
    try:
        trained, tokenizer = weights.load(options.model)
        prompt = tokenizer.encode(options.prompt or "\n").ids
        paragraph = tokenizer.encode(quality.PARAGRAPH).ids
        wanted = quality.reference(trained).perplexity(paragraph)
        print(f"f32 on one device: perplexity {wanted:.2f}")
        changes = []
        for devices in options.devices:
            model = Model(trained, Fused(), ranks.line(devices))
            perplexity = model.perplexity(paragraph)
            changes.append(perplexity / wanted - 1)
            print(f"\nfp8 on {devices} devices: perplexity {perplexity:.2f} ({changes[-1]:+.1%})")
            print(
                tokenizer.decode([*prompt, *model.generate(prompt, options.tokens, options.top_k)])
            )
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    holds = all(abs(change) <= quality.PERPLEXITY_LIMIT for change in changes)
    print(f"\nThe perplexity is {'' if holds else 'NOT '}within {quality.PERPLEXITY_LIMIT:.0%}.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
