"""Converts the PyTorch configs and tensors of published ResNets, ViTs, BERTs and GPT-2s."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_models.architectures import built_in
from keras_models.architectures.layers import Pixels, Plan
from keras_models.architectures.names import MAX_DEPTH, MAX_WIDTH
from keras_models.architectures.transformers import CausalTransformer, Transformer
from keras_models.base.errors import InputError

Json = dict[str, Any]
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_TIMM = {
    "resnet18": (built_in.BLOCKS["resnet18"], False),
    "resnet34": (built_in.BLOCKS["resnet34"], False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
# Settings that would change the arithmetic and no shape, with the values that are implemented.
_REQUIRED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "downsample_in_bottleneck": False,
    "downsample_in_first_stage": False,
    "use_swiglu_ffn": False,
    "qkv_bias": True,
}
_RENAMES: list[tuple[str, Any]] = [
    (r"^(bert|vit|dinov2|resnet)\.", ""),
    (r"^embeddings\.word_embeddings", "words"),
    (r"^embeddings\.patch_embeddings\.projection", "patches"),
    (r"^(embeddings\.LayerNorm|layernorm)", "norm"),
    (r"^encoder\.layer\.", ""),
    (r"attention\.output\.dense", "out"),
    (r"attention\.output\.LayerNorm|layernorm_before", "norm1"),
    (r"output\.LayerNorm|layernorm_after", "norm2"),
    (r"attention\.(attention|self)\.", ""),
    (r"intermediate\.dense|mlp\.fc1", "up"),
    (r"output\.dense|mlp\.fc2", "down"),
    (r"layer_scale", "scale"),
    (r"(gamma|lambda1)$", "weight"),
    (r"beta$", "bias"),
    (r"^embedder\.embedder", "layer.0"),
    (r"^encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
]
_GPT2_REQUIRED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_GPT2_RENAMES = {
    r"^(transformer\.)?(h\.)?": "",
    "wte": "words",
    "wpe": "places",
    "ln_f": "norm",
    "ln_": "norm",
    r"attn\.c_proj": "out",
    r"mlp\.c_fc": "up",
    r"mlp\.c_proj": "down",
}
_PYTORCH_NAMES = {
    **dict.fromkeys(("kernel", "gamma", "embeddings"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def architecture(config: Json, processor: Json, origin: str) -> Json:
    """Returns the config that `extractor` takes, given the contents of a timm or Transformers
    model's `config.json` and `preprocessor_config.json`."""
    kind = config.get("architecture") or config.get("model_type")
    if kind not in (*_TIMM, "resnet", "vit", "dinov2", "bert", "gpt2"):
        raise InputError(
            f"{origin} is a {kind} model. Those that load are timm's {', '.join(_TIMM)}, and "
            "Transformers' resnet, vit, dinov2, bert and gpt2."
        )
    required = {**_REQUIRED, "hidden_act": "relu" if "resnet" in kind else "gelu"}
    for key, value in (_GPT2_REQUIRED if kind == "gpt2" else required).items():
        if config.get(key, value) != value:
            raise InputError(f"{origin} has {key} = {config[key]!r}. Only {value!r} is supported.")
    if kind in ("bert", "gpt2"):
        config = _gpt2_as_bert(config) if kind == "gpt2" else config
        return {
            "family": kind,
            "blocks": _blocks(config),
            "tokens": _count(config["vocab_size"], 2**20),
            "positions": _count(config["max_position_embeddings"], 2**20),
        }

    usual = {"mean": [0.5] * 3, "std": [0.5] * 3} if kind == "vit" else _IMAGENET
    normalization = {**usual, **config.get("pretrained_cfg", {})}
    pixels = {
        key: np.broadcast_to(
            np.array(processor.get(f"image_{key}", normalization[key]), float), 3
        ).tolist()
        for key in usual
    }
    if kind in ("vit", "dinov2"):
        side = _count(config["image_size"]) if kind == "vit" else 224
        sizes = {"patch": _count(config["patch_size"]), "side": side}
        return {"family": "vit", "blocks": _blocks(config), **sizes, **pixels}
    stages, bottleneck = _TIMM.get(kind) or (config["depths"], config["layer_type"] == "bottleneck")
    width = _count(config.get("embedding_size", 64))
    blocks = {
        "blocks": [_count(n, MAX_DEPTH) for n in stages],
        "bottleneck": bottleneck,
        "width": width,
    }
    return {"family": "resnet", "blocks": blocks, "side": 224, **pixels}


def _count(value: Any, limit: int = MAX_WIDTH) -> int:
    if not 1 <= value <= limit:
        raise ValueError(f"a size of {value} is not from 1 to {limit}")
    return int(value)


def _blocks(config: Json) -> Json:
    width, heads = _count(config["hidden_size"]), _count(config["num_attention_heads"])
    if width % heads:
        raise ValueError("the heads don't divide the width")
    return {
        "layers": _count(config["num_hidden_layers"], MAX_DEPTH),
        "width": width,
        "heads": heads,
        "hidden": _count(config.get("intermediate_size") or width * config["mlp_ratio"], 2**15),
        "epsilon": float(config.get("layer_norm_eps", 1e-12)),
        "dropout": float(config.get("hidden_dropout_prob", 0)),
        "scaled": config["model_type"] == "dinov2",
    }


def extractor(x: Any, plan: Plan, config: Json) -> Any:
    """Returns a published model's features, or the logits of a GPT-2, which has its own head."""
    family, name = config["family"], plan.name
    plan.require(x, "next tokens" if family == "gpt2" else "text" if family == "bert" else "images")
    if family in ("bert", "gpt2"):
        if name.side:
            raise InputError(f"{plan.title} reads text. Leave out +{name.side}px.")
        if x.shape[1] > (limit := config["positions"]):
            raise InputError(
                f"{plan.title} reads {limit} tokens at most. Pass --max_tokens {limit}."
            )
        if family == "gpt2":
            blocks = CausalTransformer(**config["blocks"], lora=name.lora)
            return blocks.gpt2(x, config["tokens"], limit)
        return Transformer(**config["blocks"], lora=name.lora).bert(x, config["tokens"])
    side = name.side or config["side"]
    x = Pixels(side, config["mean"], config["std"])(x)
    if family == "resnet":
        if name.lora:
            raise InputError(
                f"LoRA is for transformers, and {plan.title} is a ResNet. Try +frozen."
            )
        return built_in.resnet(x, plan, **config["blocks"])
    if side % (patch := config["patch"]):
        raise InputError(
            f"{plan.title} cuts images into patches of {patch} pixels. Give it a multiple of that, "
            f"such as +{-(-side // patch) * patch}px."
        )
    return Transformer(**config["blocks"], lora=name.lora).vit(x, patch)


def is_published(layer: Any) -> bool:
    """Says whether a layer has published weights, unlike a new head or an adapter."""
    return layer.name not in ("head", "mixing") and ".lora_" not in layer.name


def fill(model: Any, tensors: Mapping[str, np.ndarray], origin: str) -> None:
    """Gives a model that `extractor` made the weights of a PyTorch state dict."""
    if "wte.weight" in tensors or "transformer.wte.weight" in tensors:
        tensors = _gpt2_tensors(tensors)
    by_name = {_renamed(key, _RENAMES): tensor for key, tensor in tensors.items()}
    for layer in filter(is_published, model.layers):
        for variable in layer.weights:
            part = variable.name
            key = f"{layer.name}.{_PYTORCH_NAMES[part]}"
            try:
                is_table = layer.name == "positions"
                value = _positions(by_name, variable.shape[0]) if is_table else by_name[key]
                if part == "kernel":  # PyTorch puts the outputs first, then the inputs
                    value = value.transpose(*range(2, value.ndim), 1, 0)
                variable.assign(value.astype(np.float32))
            except (KeyError, ValueError, IndexError):
                raise InputError(
                    f"The weights of {origin} don't match its config.json, which needs {key} of "
                    f"shape {tuple(variable.shape)}. Fetch both again."
                ) from None
            if not np.isfinite(value).all():
                raise InputError(f"{origin} is damaged: {key} is not finite. Fetch it again.")


def _gpt2_as_bert(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sizes in GPT-2's `config.json` under the names that BERT's has for them."""
    return {
        **config,
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "num_hidden_layers": config["n_layer"],
        "intermediate_size": config.get("n_inner") or 4 * config["n_embd"],
        "layer_norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "hidden_dropout_prob": config.get("resid_pdrop", 0.1),
        "max_position_embeddings": config["n_positions"],
    }


def _gpt2_tensors(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Names GPT-2's tensors after our layers, and lays them out as PyTorch's `Linear` does. GPT-2
    stores its kernels transposed, and its queries, keys and values as one."""
    by_name = {}
    for key, tensor in tensors.items():
        matrix = tensor.T if ".c_" in key else tensor
        name = _renamed(key, _GPT2_RENAMES.items())
        if "attn.c_attn" not in name:
            by_name[name] = matrix
            continue
        for part, third in zip(("query", "key", "value"), np.array_split(matrix, 3), strict=True):
            by_name[name.replace("attn.c_attn", part)] = third
    return by_name


def _renamed(key: str, renames: Iterable[tuple[str, Any]]) -> str:
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return key


def _positions(by_name: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """Returns the position embeddings, plus BERT's first token type or ViT's class token."""

    def table(name: str) -> np.ndarray:
        return by_name[f"embeddings.{name}"].astype(np.float64)

    if "embeddings.cls_token" not in by_name:
        return (
            table("position_embeddings.weight")[:count] + table("token_type_embeddings.weight")[0]
        )
    first, grid = np.split(table("position_embeddings")[0], [1])
    old, new = round(len(grid) ** 0.5), round((count - 1) ** 0.5)
    mix = _bicubic(old, new)
    grid = np.einsum("ay,bx,yxw->abw", mix, mix, grid.reshape(old, old, -1), optimize=True)
    return np.concatenate([first + table("cls_token")[0], grid.reshape(count - 1, -1)])


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns PyTorch's bicubic resizing matrix, [new, old]: a = −0.75, not TensorFlow's −0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.eye(old)[np.clip(taps, 0, old - 1).astype(int)])
