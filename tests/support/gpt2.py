"""A tiny made-up GPT-2 in the form that Transformers publishes, and its arithmetic in NumPy."""

import json

import numpy as np
import safetensors.numpy
from scipy.special import softmax

from keras_models.preprocessing.tokenizer import byte_letters

WIDTH = 8
MERGES = ["Ġ t", "h e", "Ġt he", "a a", "aa aa", "Ċ Ċ", "Ġ Ġ", "' s", "Ġ '", "Ã ©", "e 1", "1 2"]
PIECES = [*reversed(byte_letters()), *(merge.replace(" ", "") for merge in MERGES), "<|endoftext|>"]
END = len(PIECES) - 1
CONFIG = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": 2, "n_layer": 1, "n_positions": 32}
CONFIG |= {"vocab_size": len(PIECES), "eos_token_id": END}


def write(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "vocab.json").write_text(json.dumps({piece: at for at, piece in enumerate(PIECES)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
    named = {f"transformer.{key}": tensor for key, tensor in tensors().items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    return folder


def tensors():
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {f"h.0.{name}": (a * WIDTH, b * WIDTH) for name, (a, b) in sizes.items()}
    layers |= dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (WIDTH,))
    shapes = {"wte.weight": (len(PIECES), WIDTH), "wpe.weight": (32, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {key: random.normal(0, 0.6, shape).astype(np.float32) for key, shape in shapes.items()}


def logits(ids):
    t = tensors()

    def dense(x, name):
        return x @ t[f"h.0.{name}.weight"] + t[f"h.0.{name}.bias"]

    def norm(x, name):
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return standard * t[f"{name}.weight"] + t[f"{name}.bias"]

    x = t["wte.weight"][ids] + t["wpe.weight"][: len(ids)]
    parts = (
        np.split(one, 2, 1) for one in np.split(dense(norm(x, "h.0.ln_1"), "attn.c_attn"), 3, 1)
    )
    later = np.triu(np.full([len(ids)] * 2, -np.inf), 1)
    heads = [softmax(q @ k.T / 2 + later, axis=1) @ v for q, k, v in zip(*parts, strict=True)]
    x = x + dense(np.hstack(heads), "attn.c_proj")
    up = dense(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x = x + dense(
        up * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3))) / 2, "mlp.c_proj"
    )
    return norm(x, "ln_f") @ t["wte.weight"].T
