"""Trains one small transformer with each kind of dot, and compares the losses."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from examples import devices

try:
    from examples.flax.model import Sizes
    from examples.flax.training import DOTS, PYTHON_REFERENCE, Trainer
except ImportError as error:
    sys.exit(f"{error}. Install the example's packages: pip install '.[flax]'")


def _train(name: str, trainer: Trainer, steps: int) -> None:
    seconds = []
    for step in range(1, steps + 1):
        began = time.perf_counter()
        loss = trainer.step()
        seconds.append(time.perf_counter() - began)
        if step == 1 or step % 50 == 0:
            print(f"{name}: step {step}, loss {loss:.3f}", flush=True)
    typical = sorted(seconds)[(steps - 1) // 2]
    print(f"{name}: held-out loss {trainer.held_out_loss():.3f}, {1e3 * typical:.0f} ms a step")


def main(arguments: Sequence[str] | None = None, sizes: Sizes = Sizes()) -> None:  # noqa: B008
    parser = argparse.ArgumentParser("python -m examples.flax", description=__doc__)
    add = parser.add_argument
    add("--dots", nargs="+", choices=DOTS, default=["bf16", "fp8"], help="lax is plain Flax")
    add("--steps", type=devices.count, default=200)
    add("--devices", type=devices.count, default=1, help="to split each batch over")
    add("--text", type=Path, help="a file to learn; default: Python's language reference")
    options = parser.parse_args(arguments)
    devices.require(parser, options.devices)
    try:
        text = options.text.read_bytes() if options.text else PYTHON_REFERENCE
        for name in options.dots:
            trainer = Trainer(DOTS[name], sizes, options.steps, options.devices, text)
            _train(name, trainer, options.steps)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
