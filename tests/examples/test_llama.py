"""The Llama example on tiny checkpoints, written here in the layouts that are published."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import assert_close

from examples.llama import checkpoint
from examples.llama.__main__ import main
from examples.llama.layers import Fused, Plain
from examples.llama.model import Model

FP8 = np.dtype(jnp.float8_e4m3fn)
TOKENS = [3, 14, 15, 9, 2, 6, 5]
# No size is a multiple of 128, and neither two nor four devices divide the heads or the vocabulary.
CONFIG = checkpoint.Config(vocabulary=27, width=136, hidden=301, layers=1, head_size=24)
ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 32,
}


def in_fp8(w, layout, rng):
    """The tensors to store, and the matrix that they stand for. Every scale is different."""
    grid = {"tensor": (1, 1), "channel": (len(w), 1), "vector": (len(w), 1)}.get(layout)
    scale = rng.uniform(0.01, 0.1, grid or [-(-size // 128) for size in w.shape]).astype("f4")
    spread = scale if grid else np.kron(scale, np.ones((128, 128), "f4"))[: len(w), : w.shape[1]]
    values = (w / spread).astype(FP8)
    shape = {"tensor": (), "vector": (-1,)}.get(layout, scale.shape)
    name = "weight_scale" if grid else "weight_scale_inv"
    tensors = {"weight": values, name: scale.reshape(shape), "input_scale": np.ones(1, "f4")}
    return tensors, values.astype("f4") * spread


def write(folder, layout=None, edit=lambda tensors: None, **settings):
    """Returns the weights in f64."""
    config = checkpoint.Config(**vars(CONFIG) | {"is_tied": layout is None})
    rng, tensors, exact = np.random.default_rng(1), {}, {}
    for name, w in checkpoint.random(config).weights.items():
        stored, exact[name] = {"weight": w}, w
        if layout and name.endswith("_proj"):
            stored, exact[name] = in_fp8(w.astype("f4"), layout, rng)
        tensors |= {f"{name}.{key}": value for key, value in stored.items()}
    edit(tensors)
    for part in 0, 1:  # a weight and its scale may be in different files
        path = folder / f"model-0000{part + 1}-of-00002.safetensors"
        save_file(dict(list(tensors.items())[part::2]), path)
    defaults = {
        "model_type": "llama",
        "vocab_size": config.vocabulary,
        "hidden_size": config.width,
        "intermediate_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100,
        "rope_scaling": ROPE,
        "tie_word_embeddings": config.is_tied,
    }
    (folder / "config.json").write_text(json.dumps(defaults | settings), "utf-8-sig")
    return {name.removeprefix("model.layers.0."): w.astype("f8") for name, w in exact.items()}


def reference(w, tokens):
    """One head and one position at a time, in NumPy."""

    def normalize(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def scaled(frequency):
        wavelength = 2 * np.pi / frequency
        if wavelength < 32 / 4:
            return frequency
        smooth = 0 if wavelength > 32 else (32 / wavelength - 1) / 3
        return (1 - smooth) * frequency / 8 + smooth * frequency

    def heads(name, rotate):
        y = (normed @ w[f"self_attn.{name}_proj"].T).reshape(len(tokens), -1, 24)
        turned = (y[..., :12] + 1j * y[..., 12:]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], -1) if rotate else y

    angles = np.outer(range(len(tokens)), [scaled(100 ** (-i / 12)) for i in range(12)])
    x = w["model.embed_tokens"][tokens]
    normed = normalize(x, "input_layernorm")
    q, k, v = heads("q", True), heads("k", True), heads("v", False)
    mixed = np.zeros_like(q)
    for t, head in np.ndindex(q.shape[:2]):
        odds = np.exp(k[: t + 1, head // 2] @ q[t, head] / np.sqrt(24))
        mixed[t, head] = odds @ v[: t + 1, head // 2] / odds.sum()
    x = x + mixed.reshape(len(tokens), -1) @ w["self_attn.o_proj"].T
    normed = normalize(x, "post_attention_layernorm")
    gate, up = normed @ w["mlp.gate_proj"].T, normed @ w["mlp.up_proj"].T
    x = x + (gate / (1 + np.exp(-gate)) * up) @ w["mlp.down_proj"].T
    return normalize(x, "model.norm") @ w.get("lm_head", w["model.embed_tokens"]).T


@pytest.mark.parametrize(
    ("layout", "layers", "devices", "tolerance"),
    [
        (None, Plain(), 2, 1e-5),
        (None, Fused(jnp.bfloat16), 1, 0.01),
        (None, Fused(jnp.int8), 4, 0.03),
        ("tensor", Fused(FP8), 2, 0.04),  # of which most is from quantizing the head
        ("vector", Fused(jnp.bfloat16), 1, 0.01),
        ("channel", Fused(FP8), 3, 0.04),
        ("blocks", Fused(FP8), 2, 0.04),
    ],
)
def test_a_prefill_and_a_decode_give_numpys_logits(layout, layers, devices, tolerance, tmp_path):
    wanted = reference(write(tmp_path, layout), TOKENS)
    model = Model(checkpoint.load(tmp_path), layers, devices)
    prefill, cache = model(TOKENS[:-1], model.empty_cache(9), 0, last=len(TOKENS) - 1)
    decode, _ = model(TOKENS[-1:], cache, len(TOKENS) - 1)
    assert_close(np.concatenate([prefill, decode]), wanted, tolerance)


def write_tokenizer(folder):
    vocabulary = {chr(ord("a") + i): i for i in range(26)} | {">": 26}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "model": model, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}"
    settings = {"chat_template": template, "bos_token": {"content": "z"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return list(vocabulary)


def test_the_command_answers_until_a_stop_token(tmp_path, capsys):
    w, letters = write(tmp_path, "channel"), write_tokenizer(tmp_path)
    tokens = [letters.index(letter) for letter in "zhi>"]
    for _ in range(4):
        tokens.append(int(reference(w, tokens)[-1].argmax()))
    *answer, stop = tokens[4:]
    assert stop not in answer
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [99, stop]}))
    main(["hi", "--model", str(tmp_path), "--devices", "2", "--weights", "bf16"])
    out, err = capsys.readouterr()
    assert out == "".join(letters[token] for token in answer) + "\n"
    assert "loading: 100%" in err
    assert "answer: 4 tokens" in err


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "qwen2"}, "model_type='qwen2'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type='yarn'"),
        ({"intermediate_size": 300}, r"gate_proj has shape \(301, 136\)"),
        ({"edit": lambda t: t.pop(f"{UP}.weight")}, "lack .*up_proj.weight"),
        ({"edit": lambda t: t.pop(f"{UP}.weight_scale")}, "has no weight_scale"),
        ({"edit": lambda t: t.update({f"{UP}.weight_scale": np.ones(3, "f4")})}, "neither one"),
        ({"edit": lambda t: t.update({f"{UP}.bias": np.ones(301, "f4")})}, "no use for .*bias"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_numbers_is_refused(options, message, tmp_path):
    write(tmp_path, "channel", **options)
    with pytest.raises(SystemExit, match=message):
        main(["hi", "--model", str(tmp_path)])


def test_a_cut_download_is_named(tmp_path):
    write(tmp_path)
    path = tmp_path / "model-00002-of-00002.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=f"{path.name} is not a whole safetensors file"):
        main(["hi", "--model", str(tmp_path)])


@pytest.mark.slow
def test_smollm_knows_a_capital(capsys):
    main(["What is the capital of France?", "--devices", "2", "--tokens", "20"])
    assert "Paris" in capsys.readouterr().out
