"""Builds a model from its spec. The model maps encoded rows to logits."""

import dataclasses
import functools
import itertools
import re
from typing import Any

import keras

from keras_models.architectures import built_in, published, transformers
from keras_models.architectures.names import AS_IS, FAMILIES, Name
from keras_models.base.trust import require_trusted
from keras_models.core import packing
from keras_models.core.random import seeded
from keras_models.core.topology import named_library, with_architecture
from keras_models.importing import keras_config, surgery, user_function
from keras_models.tasks.registry import build_task, with_task

_MIXING_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Describes a model, so that it can be built again. A run stores it as JSON."""

    name: str  # as `keras_models.architectures.names` reads it
    input_shape: tuple[int, ...]
    classes: int
    pixels: surgery.Pixels = "centred"  # what its first layer takes
    config: dict[str, Any] | None = None  # the architecture of any model that is not built in
    tokens: int = 0  # for text: how many different ids a row may hold
    task: dict[str, Any] | None = None  # None for classification; `classes` is the head's width
    table_width: int = 0  # of a table that is packed after the text or image of `input_shape`

    @classmethod
    def from_json(cls, json: dict[str, Any]) -> "ModelSpec":
        return cls(**{**json, "input_shape": tuple(json["input_shape"])})

    def build(self, seed: int = 0) -> keras.Model:
        """Returns the model with new weights, which follow from `seed`."""
        name = Name.parse(self.name)
        with seeded(seed):
            if name.is_own:
                return self._users_model(name, seed)
            return with_architecture(self.fit(self._assembled(name, seed), seed), repr(self))

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that a user's function may take."""
        names = ("input_shape", "classes", "tokens", "table_width")
        return {name: getattr(self, name) for name in names}

    def with_one_input(self, model: keras.Model) -> keras.Model:
        """Feeds a user's model from one row, if it or the data has several inputs."""
        if len(model.inputs) == 1 and not self.table_width:
            return model
        origin = self.name.removeprefix(AS_IS)
        return surgery.join_inputs(
            model, self.input_shape, self.table_width, self.tokens, self.pixels, origin
        )

    def fit(self, model: keras.Model, seed: int) -> keras.Model:
        """Adapts `model` to this spec's inputs and outputs."""
        fed, origin = model, self.name.removeprefix(AS_IS)
        if not self.table_width:
            fed = surgery.adapt_input(model, self.input_shape, self.pixels, origin, self.tokens)
        task = build_task(self.task, self.classes)
        if task.positions:
            fitted = surgery.fit_to_masks if task.has_masks else transformers.require_causal
            return with_task(fitted(fed, (*task.positions, self.classes), origin), task)
        if self.name.startswith(AS_IS):
            return fed
        fits = surgery.has_head_for(fed, task)
        if not fits and task.has_classes and self.classes == 2:
            binary = surgery.keep_binary_head(fed)
            if surgery.is_classifier(binary, 2):
                return with_task(binary, task)
        return with_task(fed if fits else surgery.replace_head(fed, task, seed), task)

    def _users_model(self, name: Name, seed: int) -> keras.Model:
        """Builds a user's model from its stored Keras config, or by calling its function."""
        require_trusted(name.base)
        config = dict(self.config or {})
        library, is_plain = config.pop("library"), config.pop("plain_reading", False)
        if "class_name" in config:
            model = keras_config.from_config(
                config, named_library(library), self.name, listed_lookups=is_plain
            )
        else:
            model = user_function.rebuild(name.base, self.arguments, config, library)
        if is_plain:
            return surgery.fit_as_plain_chain(
                model, functools.partial(self.fit, seed=seed), name.base
            )
        return self.fit(self.with_one_input(model), seed)

    def _assembled(self, name: Name, seed: int) -> keras.Model:
        """Builds a built-in or published architecture, with a head for the task."""
        initializers = (
            keras.initializers.GlorotUniform((seed * 1009 + n) % 2**31) for n in itertools.count()
        )
        task = build_task(self.task, self.classes)
        typed, next_tokens = self.name.removeprefix(AS_IS), task.reads_windows
        plan = built_in.Plan(typed, name, self.tokens, initializers, next_tokens, task.has_masks)
        if self.table_width:
            row, x, table = packing.packed_input(self.input_shape, self.table_width, self.tokens)
            plan = dataclasses.replace(plan, table=table)
        else:
            row = x = keras.Input(self.input_shape, dtype="int32" if self.tokens else "float32")
        if self.config:
            outputs = published.extractor(x, plan, self.config)
        else:
            plan.require(x, FAMILIES[name.base].takes)
            outputs = built_in.extractor(x, plan)
        if self.table_width and name.base not in built_in.TAKING_A_TABLE:
            outputs = keras.layers.Concatenate()([outputs, plan.table])
            if not self.name.startswith(AS_IS):  # so that a column can change what a word means
                outputs = keras.layers.Dense(
                    _MIXING_WIDTH, "relu", kernel_initializer=next(initializers), name="mixing"
                )(outputs)
        has_head = next_tokens and self.config  # a published GPT-2 brings its own
        if not (self.name.startswith(AS_IS) or has_head):
            # On pretrained features, Glorot's initializer gives large, wrong logits.
            quiet = keras.initializers.RandomNormal(stddev=0.002)
            start = quiet if self.config else next(initializers)
            outputs = task.head(start)(outputs)
        title = re.sub("[^A-Za-z0-9-]+", "_", self.name).strip("_-")  # a valid name scope
        model = keras.Model(row, outputs, name=title or None)
        for layer in filter(published.is_published, model.layers) if name.frozen else ():
            layer.trainable = False
        return model
