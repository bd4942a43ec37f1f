"""Architectures by name. Each maps encoded rows to logits, and starts from a seed.

A name is a family, with its usual widths or with others: `mlp`, `mlp-64-32`, `cnn-8-16-64`.
A name that ends in `.keras` stands for a user's own model, whose config the spec then holds.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

import keras

from keras_models import serialized, surgery
from keras_models.options import InputError, choose

Initializers = Iterator[keras.initializers.Initializer]
Layers = list[keras.layers.Layer]
_USUAL_WIDTHS = {"mlp": (200,), "cnn": (16, 32, 128)}
_WIDEST = 8192


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a model again. It is stored as JSON."""

    name: str
    input_shape: tuple[int, ...]
    classes: int
    pixels: surgery.Pixels = "centred"  # what its first layer takes
    config: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, json: dict[str, Any]) -> "ModelSpec":
        return cls(**{**json, "input_shape": tuple(json["input_shape"])})

    def build(self, seed: int = 0) -> keras.Model:
        own = serialized.from_config(self.config, self.name) if self.config else self._named(seed)
        return self.fit(own, seed)

    def fit(self, model: Any, seed: int) -> keras.Model:
        """`model`, made to take these inputs and give these classes."""
        fed = surgery.taking(model, self.input_shape, self.pixels, self.name)
        return surgery.giving(fed, self.classes, seed)

    def _named(self, seed: int) -> keras.Model:
        initializers = (
            keras.initializers.GlorotUniform((seed * 1009 + n) % 2**31) for n in itertools.count()
        )
        family, widths = _parse(self.name)
        extractor = {"mlp": _mlp, "cnn": _cnn}[family](self.input_shape, widths, initializers)
        head = keras.layers.Dense(self.classes, kernel_initializer=next(initializers))
        return keras.Sequential([keras.Input(self.input_shape), *extractor, head], name=self.name)


def check_name(name: str) -> str:
    if not is_file(name):
        _parse(name)
    return name


def is_file(name: str) -> bool:
    return name.lower().endswith(".keras")


def smaller_models(name: str) -> list[str]:
    """Three sizes of a model, ending with itself."""
    if is_file(name):
        raise InputError(f"{name} has no smaller sizes. Name each model in --prototypes.")
    family, widths = _parse(name)
    divisors = (12, 3) if family == "mlp" else (4, 2)
    shrunk = ([str(max(width // divisor, 2)) for width in widths] for divisor in divisors)
    return [*("-".join([family, *own]) for own in shrunk), name]


def larger_models(name: str) -> list[str]:
    """Five variants of a model, ending with itself. As in pFedMoE's paper, the first dense layer
    is wider, and one has fewer filters."""
    if is_file(name):
        return [name]
    family, widths = _parse(name)
    filters, (first, *rest) = (widths[:2], widths[2:]) if family == "cnn" else ((), widths)
    fewer = ((filters[0], max(filters[1] // 2, 1)), 4) if filters else ((), 3)
    variants = [
        (*own, min(round(first * factor), _WIDEST), *rest)
        for own, factor in [(filters, 4), fewer, (filters, 2), (filters, 1.6)]
    ]
    return [*dict.fromkeys([*("-".join(map(str, (family, *own))) for own in variants), name])]


def _parse(name: str) -> tuple[str, tuple[int, ...]]:
    family, *given = name.split("-")
    usual = _USUAL_WIDTHS[choose("model", family, _USUAL_WIDTHS)]
    fitting = all(re.fullmatch("[1-9][0-9]*", width) and int(width) <= _WIDEST for width in given)
    if not fitting or (family == "cnn" and len(given) in (1, 2)):
        raise InputError(
            f"Can't read the model {name!r}. Give widths up to {_WIDEST}, as in mlp-64-32 for two "
            "hidden layers, or cnn-8-16-64 for two convolutions and a dense layer (or more)."
        )
    return family, tuple(map(int, given)) or usual


def _mlp(_: tuple[int, ...], widths: tuple[int, ...], initializers: Initializers) -> Layers:
    hidden = [keras.layers.Dense(n, "relu", kernel_initializer=next(initializers)) for n in widths]
    return [keras.layers.Flatten(), *hidden]


def _cnn(shape: tuple[int, ...], widths: tuple[int, ...], initializers: Initializers) -> Layers:
    if len(shape) != 3 or min(shape[:2]) < 4:
        raise InputError("The model cnn needs images of at least 4×4 pixels. Use --model mlp.")
    padding = "valid" if min(shape[:2]) >= 16 else "same"  # or nothing of a small image is left
    layers = []
    for filters in widths[:2]:
        start = next(initializers)
        convolution = keras.layers.Conv2D(
            filters, 5, 1, padding, activation="relu", kernel_initializer=start
        )
        layers += [convolution, keras.layers.MaxPooling2D()]
    return layers + _mlp(shape, widths[2:], initializers)
