"""Tiny models in the form that Transformers publishes, and their arithmetic in NumPy."""

import json

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, softmax

WIDTH = 8
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "un", "##able", "##aff", "cafe", "!"]
PIECES += [*"aσ北", "##σ", "##a", *(f"w{n}" for n in range(200))]
_BLOCKS = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
_CONFIGS = {
    "bert": {**_BLOCKS, "vocab_size": len(PIECES), "max_position_embeddings": 128, "hidden_dropout_prob": 0.1},
    "vit": {**_BLOCKS, "image_size": 8, "patch_size": 4},
    "resnet": {"depths": [1, 1], "layer_type": "basic", "embedding_size": 4},
}  # fmt: skip
_TOP, _SECOND = "encoder.layer.0.", "encoder.stages.1.layers.0."
_CONVOLUTIONS = {
    "embedder.embedder": (4, 3, 7, 7),
    **{f"encoder.stages.0.layers.0.layer.{at}": (4, 4, 3, 3) for at in (0, 1)},
    f"{_SECOND}layer.0": (8, 4, 3, 3),
    f"{_SECOND}layer.1": (8, 8, 3, 3),
    f"{_SECOND}shortcut": (8, 4, 1, 1),
}


def write(folder, kind):
    folder.mkdir()
    config = {"model_type": kind, "intermediate_size": 16, **_CONFIGS[kind]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    named = {f"{kind}.{key}": tensor for key, tensor in tensors(kind).items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    return folder


def tensors(kind):
    if kind == "resnet":
        shapes = {f"{name}.convolution.weight": shape for name, shape in _CONVOLUTIONS.items()}
        for name, shape in _CONVOLUTIONS.items():
            for part in ("weight", "bias", "running_mean", "running_var"):
                shapes[f"{name}.normalization.{part}"] = shape[:1]
    else:
        attention, norms = _names(kind)
        layers = {f"{attention}.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")}
        layers |= {
            f"{_TOP}attention.output.dense": (WIDTH, WIDTH),
            **dict.fromkeys(norms, (WIDTH,)),
        }
        layers |= {f"{_TOP}intermediate.dense": (16, WIDTH), f"{_TOP}output.dense": (WIDTH, 16)}
        if kind == "vit":
            layers["embeddings.patch_embeddings.projection"] = (WIDTH, 3, 4, 4)
            shapes = {"embeddings.cls_token": (1, 1, WIDTH)}
            shapes["embeddings.position_embeddings"] = (1, 5, WIDTH)
        else:
            tables = {"word": len(PIECES), "position": 128, "token_type": 2}
            shapes = {f"embeddings.{k}_embeddings.weight": (n, WIDTH) for k, n in tables.items()}
        for name, shape in layers.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    found = {key: random.normal(0, 0.4, shape).astype(np.float32) for key, shape in shapes.items()}
    return {key: abs(one) + 0.5 if key.endswith("_var") else one for key, one in found.items()}


def features(kind, x):
    """Of one row: its token ids without padding, or its RGB pixels from 0 to 1."""
    return _resnet(tensors(kind), x) if kind == "resnet" else _transformer(kind, tensors(kind), x)


def _names(kind):
    if kind == "vit":
        norms = ("layernorm", f"{_TOP}layernorm_before", f"{_TOP}layernorm_after")
        return f"{_TOP}attention.attention", norms
    norms = ("embeddings.", f"{_TOP}attention.output.", f"{_TOP}output.")
    return f"{_TOP}attention.self", [f"{owner}LayerNorm" for owner in norms]


def _transformer(kind, t, x):
    attention, (outer, first, second) = _names(kind)

    def dense(x, name):
        return x @ t[f"{name}.weight"].T + t[f"{name}.bias"]

    def norm(x, name):
        standard = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return standard * t[f"{name}.weight"] + t[f"{name}.bias"]

    def attend(x):
        parts = (np.split(dense(x, f"{attention}.{p}"), 2, 1) for p in ("query", "key", "value"))
        heads = [softmax(q @ k.T / 2, axis=1) @ v for q, k, v in zip(*parts, strict=True)]
        return dense(np.hstack(heads), f"{_TOP}attention.output.dense")

    def mix(x):
        up = dense(x, f"{_TOP}intermediate.dense")
        return dense(up * (1 + erf(up / 2**0.5)) / 2, f"{_TOP}output.dense")

    if kind == "bert":
        word, position, segment = (
            t[f"embeddings.{k}_embeddings.weight"] for k in ("word", "position", "token_type")
        )
        x = norm(word[x] + position[: len(x)] + segment[0], outer)
        x = norm(x + attend(x), first)
        return norm(x + mix(x), second).mean(0)
    kernel, bias = (t[f"embeddings.patch_embeddings.projection.{p}"] for p in ("weight", "bias"))
    patches = _convolved(2 * x - 1, kernel, 4, 0).reshape(4, WIDTH) + bias
    x = np.vstack([t["embeddings.cls_token"][0], patches]) + t["embeddings.position_embeddings"][0]
    x = x + attend(norm(x, first))
    return norm(x + mix(norm(x, second)), outer)[0]


def _resnet(t, x):
    def layer(x, name, stride=1):
        kernel = t[f"{name}.convolution.weight"]
        parts = ("weight", "bias", "running_mean", "running_var")
        scale, shift, mean, variance = (t[f"{name}.normalization.{part}"] for part in parts)
        y = _convolved(x, kernel, stride, kernel.shape[2] // 2)
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + shift

    x = layer((x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], "embedder.embedder", 2).clip(0)
    x = _windows(x, 3, 2, 1).max(axis=(3, 4))
    for name, stride in (("encoder.stages.0.layers.0.", 1), (_SECOND, 2)):
        y = layer(layer(x, f"{name}layer.0", stride).clip(0), f"{name}layer.1")
        x = (y + (x if stride == 1 else layer(x, f"{name}shortcut", 2))).clip(0)
    return x.mean(axis=(0, 1))


def _convolved(x, kernel, stride, padding):
    return np.einsum("yxcab,ocab->yxo", _windows(x, kernel.shape[2], stride, padding), kernel)


def _windows(x, size, stride, padding):
    padded = np.pad(x, [(padding, padding)] * 2 + [(0, 0)])
    return sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride]
