"""GPT-2's weights in f32, under the names that its checkpoints use."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

REPOSITORY = "openai-community/gpt2"
_FILES = ["config.json", "model.safetensors", "tokenizer.json"]


@dataclass(frozen=True)
class Weights:
    arrays: dict[str, np.ndarray]
    layers: int
    heads: int

    @property
    def vocabulary(self) -> int:
        return self.arrays["wte.weight"].shape[0]

    @property
    def positions(self) -> int:
        return self.arrays["wpe.weight"].shape[0]

    @property
    def width(self) -> int:
        return self.arrays["wte.weight"].shape[1]

    def pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.arrays[f"{name}.weight"], self.arrays[f"{name}.bias"]


def load(source: str = REPOSITORY) -> tuple[Weights, Any]:
    """The weights and the tokenizer, from a folder or a repository of the Hugging Face hub."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    is_local = Path(source).is_dir()
    folder = Path(source if is_local else snapshot_download(source, allow_patterns=_FILES))
    if missing := [name for name in _FILES if not (folder / name).exists()]:
        raise FileNotFoundError(f"{source} lacks {', '.join(missing)}")
    config, tensors, tokenizer = (folder / name for name in _FILES)
    sizes = json.loads(config.read_text())
    arrays = {
        name.removeprefix("transformer."): array.astype(np.float32, copy=False)
        for name, array in load_file(tensors).items()
    }
    return Weights(arrays, sizes["n_layer"], sizes["n_head"]), Tokenizer.from_file(
        tokenizer
    ).compile()


def random(layers: int = 2, heads: int = 4, width: int = 64, vocabulary: int = 101) -> Weights:
    """Untrained weights, for tests and for timing without a download."""
    rng = np.random.default_rng(0)

    def normal(deviation: float, *shape: int) -> np.ndarray:
        return deviation * rng.standard_normal(shape, np.float32)

    arrays = {
        "wte.weight": normal(2 * width**-0.5, vocabulary, width),
        "wpe.weight": normal(2 * width**-0.5, 1024, width),
    }
    for name in ["ln_f", *(f"h.{i}.ln_{j}" for i in range(layers) for j in (1, 2))]:
        arrays |= {f"{name}.weight": 1 + normal(0.1, width), f"{name}.bias": normal(0.1, width)}
    shapes = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for layer in range(layers):
        for name, (k, n) in shapes.items():
            arrays[f"h.{layer}.{name}.weight"] = normal((k * width) ** -0.5, k * width, n * width)
            arrays[f"h.{layer}.{name}.bias"] = normal(0.1, n * width)
    return Weights(arrays, layers, heads)
