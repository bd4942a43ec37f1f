"""Runs store a model's weights by position. This gives each position its own random values, so that
the logits change if the order or the arithmetic does. As a script, it prints what `weight_order.json`
holds, which commit 153d07e wrote on Keras 2.14."""

import json

import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network

_BLOCKS = {"layers": 2, "width": 8, "heads": 2, "hidden": 16, "epsilon": 1e-6, "dropout": 0.0}
_TEXT = {"blocks": _BLOCKS, "tokens": 11, "positions": 9}
_VIT = {
    "blocks": _BLOCKS | {"scaled": True},
    "patch": 4,
    "side": 8,
    "mean": [0.5] * 3,
    "std": [0.3] * 3,
}
_NEXT = {"kind": "next_token", "length": 8}
_IMAGES = ["cnn-3-3-3", "resnet10-4", "resnet8-4+gn", "shufflenetv2-8", "mobilenetv2-35", "vit-2-8"]
SPECS = [
    *(ModelSpec(name, (8, 8, 3), 3) for name in _IMAGES),
    ModelSpec("bag-4-4", (8,), 3, tokens=11),
    ModelSpec("gpt-2-8", (8,), 11, tokens=11, task=_NEXT),
    ModelSpec("hf:a/bert+lora2", (8,), 3, tokens=11, config={"family": "bert", **_TEXT}),
    ModelSpec(
        "hf:a/gpt2+lora2", (8,), 11, tokens=11, task=_NEXT, config={"family": "gpt2", **_TEXT}
    ),
    ModelSpec("hf:a/vit", (8, 8, 3), 3, config={"family": "vit", **_VIT}),
]


def logits(spec):
    network, random = Network(spec.build()), np.random.default_rng(0)

    def values(one):
        if one.shape.rank == 1:
            return np.float32(random.uniform(0.5, 1, one.shape))
        return np.float32(random.normal(size=one.shape) / np.sqrt(np.prod(one.shape[:-1])))

    weights = tf.nest.map_structure(values, network.weight_spec)
    x = random.uniform(1, 10 if spec.tokens else 2, (1, *spec.input_shape))
    found = network(weights, x.astype(network.input_spec.dtype.as_numpy_dtype)).logits
    return found.numpy().ravel()[-3:]


if __name__ == "__main__":
    print(json.dumps({one.name: logits(one).astype(float).round(5).tolist() for one in SPECS}))
