"""How close a model must stay to the f32 model on one device."""

from pathlib import Path

import jax
import numpy as np

from bench import ranks
from bench.gpt2.linears import Plain
from bench.gpt2.model import Model
from bench.gpt2.weights import Weights

PARAGRAPH = (Path(__file__).parent / "paragraph.txt").read_text().strip()
PERPLEXITY_LIMIT = 0.03
DIVERGENCE_LIMIT = 0.1  # in nats. fp8's rounding stays under it, and a wrong position does not


def reference(weights: Weights) -> Model:
    return Model(weights, Plain(), ranks.line(1))


def check_logits(name: str, got: np.ndarray, wanted: np.ndarray) -> None:
    """By the mean Kullback-Leibler divergence of the predictions."""
    p, q = (np.asarray(jax.nn.log_softmax(logits)) for logits in (wanted, got))
    if not (divergence := (np.exp(p) * (p - q)).sum(-1).mean()) <= DIVERGENCE_LIMIT:
        raise AssertionError(f"{name} diverges from the f32 model by {divergence:.3g} nats")
