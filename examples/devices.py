"""The `--devices` option that the examples' commands share."""

import argparse
import os

import jax


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def require(parser: argparse.ArgumentParser, devices: int) -> None:
    """Makes that many of the CPU, unless the user has chosen their number."""
    if jax.config.jax_num_cpu_devices < 1 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", devices)
    if devices > jax.device_count():
        parser.error(f"--devices is {devices}, but JAX has {jax.device_count()}")
