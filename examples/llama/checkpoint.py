"""Reads a Llama checkpoint in the Hugging Face layout, with float or 8-bit weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcoll import Quantized

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I8": np.int8,
}
# Scales for activations and caches, which stay unquantized here, and a table that is recomputed.
_UNNEEDED = ("input_scale", "k_scale", "v_scale", "kv_scale", "inv_freq")

Weight = np.ndarray | Quantized


@dataclass(frozen=True)
class Config:
    """By default, that of a tiny model."""

    vocabulary: int = 101
    width: int = 48
    hidden: int = 80
    layers: int = 2
    heads: int = 6
    kv_heads: int = 3
    head_size: int = 8
    positions: int = 2048
    epsilon: float = 1e-5
    rope_theta: float = 1e4
    # Llama 3's: the factor, the low and the high frequency factor, and the original positions.
    rope_scaling: tuple[float, float, float, float] | None = None
    is_tied: bool = True

    @property
    def head(self) -> str:
        return "model.embed_tokens" if self.is_tied else "lm_head"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the weights, by their names in a checkpoint."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        layer = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.hidden, self.width),
            "mlp.up_proj": (self.hidden, self.width),
            "mlp.down_proj": (self.width, self.hidden),
        }
        shapes = {"model.embed_tokens": (self.vocabulary, self.width), "model.norm": (self.width,)}
        shapes |= {f"model.layers.{i}.{n}": s for i in range(self.layers) for n, s in layer.items()}
        return shapes | {self.head: (self.vocabulary, self.width)}


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    weights: dict[str, Weight]


def fetch(source: str) -> Path:
    """A folder as it is, or a repository of the Hugging Face hub in the local cache."""
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", "tokenizer.json", "*.jinja", "model*.safetensors"]
    return Path(snapshot_download(source, allow_patterns=patterns))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def load(folder: Path) -> Checkpoint:
    settings = read_json(folder / "config.json")
    try:
        config = _config(settings)
    except KeyError as error:
        raise ValueError(f"{folder / 'config.json'} lacks {error}") from None
    tensors, weights = _tensors(folder), {}
    for name, shape in config.shapes().items():
        if f"{name}.weight" not in tensors:
            raise ValueError(f"the safetensors files in {folder} lack {name}.weight")
        weights[name] = _take_weight(tensors, name, settings.get("quantization_config") or {})
        if weights[name].shape != shape:
            raise ValueError(f"{name} has shape {weights[name].shape}; config.json implies {shape}")
    # A tied head may be stored as well.
    unused = [
        n for n in tensors if not n.endswith(_UNNEEDED) and not n.startswith("lm_head.weight")
    ]
    if unused:
        raise ValueError(f"the model has no use for {min(unused)}, and would be wrong without it")
    return Checkpoint(config, weights)


def random(config: Config) -> Checkpoint:
    """Untrained weights, for tests and for timing without a download."""
    rng = np.random.default_rng(0)
    weights: dict[str, Weight] = {}
    for name, shape in config.shapes().items():
        noise = rng.standard_normal(shape, np.float32)
        weight = 1 + 0.1 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        weights[name] = weight.astype(jnp.bfloat16)
    return Checkpoint(config, weights)


def _config(settings: dict[str, Any]) -> Config:
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    for name, value, known in [
        ("model_type", settings["model_type"], ["llama"]),
        ("hidden_act", settings.get("hidden_act", "silu"), ["silu"]),
        ("rope_type", rope_type, ["default", "llama3"]),
    ]:
        if value not in known:
            raise ValueError(f"config.json has {name}={value!r}, but this runs only {known}")
    factors = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    return Config(
        vocabulary=settings["vocab_size"],
        width=width,
        hidden=settings["intermediate_size"],
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_size=settings.get("head_dim") or width // heads,
        positions=settings["max_position_embeddings"],
        epsilon=settings["rms_norm_eps"],
        rope_theta=rope.get("rope_theta", settings.get("rope_theta", 1e4)),
        rope_scaling=tuple(rope[key] for key in factors) if rope_type == "llama3" else None,
        is_tied=settings.get("tie_word_embeddings", False),
    )


def _tensors(folder: Path) -> dict[str, np.ndarray]:
    import safetensors

    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            entries = safetensors.deserialize(path.read_bytes())  # its NumPy reader has no fp8
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
        for name, entry in entries:
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name} has type {entry['dtype']}, not one of {list(_DTYPES)}")
            array = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
            tensors[name] = array.reshape(entry["shape"])
    return tensors


def _take_weight(tensors: dict[str, np.ndarray], name: str, scheme: dict[str, Any]) -> Weight:
    values = tensors.pop(f"{name}.weight")
    if values.itemsize > 1:
        return values
    # In spite of its name, this scale too multiplies the values.
    if (scale := tensors.pop(f"{name}.weight_scale_inv", None)) is not None:
        return Quantized(values, scale, scheme.get("weight_block_size") or (128, 128))
    if (scale := tensors.pop(f"{name}.weight_scale", None)) is None:
        raise ValueError(f"{name} is {values.dtype}, but has no weight_scale or weight_scale_inv")
    if scale.size not in (1, len(values)) or scale.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name}.weight_scale has shape {scale.shape}, "
            f"which is neither one scale nor one for each of {len(values)} channels"
        )
    return Quantized(values, scale.reshape(-1, 1))
