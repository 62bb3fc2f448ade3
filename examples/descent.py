"""Trains with two forms of one loss, and checks that they learn the same."""

from collections.abc import Callable
from typing import Any

import jax

from bench import ranks

RATE = 0.5

Loss = Callable[[Any, Any, Any], jax.Array]


def _train(loss: Loss, params: Any, x: Any, y: Any, steps: int) -> tuple[list[float], Any]:
    @jax.jit
    def step(params: Any) -> tuple[jax.Array, Any]:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        return value, jax.tree.map(lambda p, g: p - RATE * g, params, grads)

    losses = []
    for _ in range(steps):
        value, params = ranks.to_numpy(step(params))
        losses.append(float(value))
    return losses, params


def compare(loss: Loss, reference: Loss, params: Any, x: Any, y: Any, steps: int) -> str:
    losses, trained = _train(loss, params, x, y, steps)
    wanted_losses, wanted = _train(reference, params, x, y, steps)
    ranks.check("the losses", losses, wanted_losses, 1e-4)
    for (path, got), leaf in zip(
        jax.tree.leaves_with_path(trained), jax.tree.leaves(wanted), strict=True
    ):
        ranks.check(f"the trained params{jax.tree_util.keystr(path)}", got, leaf, 1e-4)
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the loss does not fall: {losses}")
    return f"the loss falls from {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps"
