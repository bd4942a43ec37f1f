"""Architectures by name. Each maps encoded rows to logits, and starts from a seed."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_models.options import InputError

Initializers = Iterator[keras.initializers.Initializer]


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a model again. It is stored as JSON."""

    name: str
    input_shape: tuple[int, ...]
    classes: int

    @classmethod
    def from_json(cls, json: dict[str, Any]) -> "ModelSpec":
        return cls(json["name"], tuple(json["input_shape"]), json["classes"])

    def build(self, seed: int = 0) -> keras.Model:
        initializers = (
            keras.initializers.GlorotUniform((seed * 1009 + n) % 2**31) for n in itertools.count()
        )
        extractor = _EXTRACTORS[self.name](self.input_shape, initializers)
        head = keras.layers.Dense(self.classes, kernel_initializer=next(initializers))
        return keras.Sequential([keras.Input(self.input_shape), *extractor, head], name=self.name)


def _hidden(width: int, initializers: Initializers) -> list[keras.layers.Layer]:
    dense = keras.layers.Dense(width, "relu", kernel_initializer=next(initializers))
    return [keras.layers.Flatten(), dense]


def _mlp(_: tuple[int, ...], initializers: Initializers) -> list[keras.layers.Layer]:
    return _hidden(200, initializers)


def _gate(_: tuple[int, ...], initializers: Initializers) -> list[keras.layers.Layer]:
    return _hidden(64, initializers)


def _cnn(shape: tuple[int, ...], initializers: Initializers) -> list[keras.layers.Layer]:
    if len(shape) != 3 or min(shape[:2]) < 4:
        raise InputError("The model cnn needs images of at least 4×4 pixels. Use --model mlp.")
    padding = "valid" if min(shape[:2]) >= 16 else "same"  # or nothing of a small image is left
    layers = []
    for filters in (16, 32):
        layers += [
            keras.layers.Conv2D(
                filters,
                5,
                padding=padding,
                activation="relu",
                kernel_initializer=next(initializers),
            ),
            keras.layers.MaxPooling2D(),
        ]
    return layers + _hidden(128, initializers)


_EXTRACTORS: dict[str, Callable[[tuple[int, ...], Initializers], list[keras.layers.Layer]]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "gate": _gate,
}
MODEL_NAMES = ("mlp", "cnn")  # those that users may ask for
