"""What the core needs from the layers above it. jaxcoll/_src/__init__.py fills it in."""

from collections.abc import Callable

# To be called before a program that may have our custom calls is compiled for CPU.
install_pass: Callable[[], None]

# The same for GPUs. It takes the processes that call it together, if there are several.
start_gpus: Callable[..., None]
