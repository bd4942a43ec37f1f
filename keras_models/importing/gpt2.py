"""Converts the config, tensors and tokeniser files of a published GPT-2."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_models.preprocessing.byte_tokenizers import byte_letters

# Settings that would change the arithmetic and no shape, with the values that are implemented.
REQUIRED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_RENAMES = {
    r"^(transformer\.)?(h\.)?": "",
    "wte": "words",
    "wpe": "places",
    "ln_f": "norm",
    "ln_": "norm",
    r"attn\.c_proj": "out",
    r"mlp\.c_fc": "up",
    r"mlp\.c_proj": "down",
}


def as_bert_config(config: Mapping[str, Any]) -> dict[str, Any]:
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


def as_linear_layers(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Names GPT-2's tensors after our layers, and lays them out as PyTorch's `Linear` does. GPT-2
    stores its kernels transposed, and its queries, keys and values as one."""
    found = {}
    for key, tensor in tensors.items():
        own = tensor.T if ".c_" in key else tensor
        name = key
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if "attn.c_attn" not in name:
            found[name] = own
            continue
        for part, third in zip(("query", "key", "value"), np.array_split(own, 3), strict=True):
            found[name.replace("attn.c_attn", part)] = third
    return found


def tokenizer(
    saved: Mapping[str, Any], settings: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of a `BytePairTokenizer`, given the contents of `tokenizer.json`,
    `tokenizer_config.json` and `config.json`. It raises ValueError if they don't fit."""
    vocabulary, merges = saved["model"]["vocab"], saved["model"]["merges"]
    splitter = saved.get("pre_tokenizer") or {"type": "ByteLevel"}
    spaced = settings.get("add_prefix_space") or splitter.get("add_prefix_space")
    if spaced or splitter["type"] != "ByteLevel" or saved.get("normalizer"):
        raise ValueError("it changes or splits text in another way than GPT-2's")
    tokens, end = config["vocab_size"], config.get("eos_token_id", 50256)
    pieces = {at: piece for piece, at in vocabulary.items()}
    # Some models round their table up, but none by a tenth.
    if not (0.9 * tokens <= len(pieces) and pieces.keys() <= {*range(tokens)}):
        raise ValueError(f"it has {len(pieces):,} tokens, and the model {tokens:,}")
    if end not in range(tokens):
        raise ValueError(f"the eos_token_id of config.json, {end}, is none of the tokens")
    if not vocabulary.keys() >= {*byte_letters()}:
        raise ValueError("some bytes have no token")
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    for pair in pairs:
        if len(pair) != 2 or not vocabulary.keys() >= {*pair, "".join(pair)}:
            raise ValueError(f"the merge {' '.join(pair)!r} is not in the vocabulary")
    if not pairs or len(pairs) < 0.9 * (len(pieces) - 256) - 1:
        raise ValueError(f"{len(pairs):,} merges can't make {len(pieces):,} tokens")
    return {
        "pieces": [pieces.get(at, "") for at in range(tokens)],
        "merges": [" ".join(pair) for pair in pairs],
        "end": end,
    }
