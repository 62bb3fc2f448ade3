"""Runs each example on four CPU devices."""

import jax

from examples import experts, halo, pipeline


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    for example in experts, pipeline, halo:
        print(f"{example.__name__}: {example.run()}, with the result of one device")


if __name__ == "__main__":
    main()
