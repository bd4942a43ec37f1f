"""Lists the named models, and loads one with published weights, the user's, or random ones."""

import dataclasses
import logging
from os import PathLike
from pathlib import Path
from typing import Any

import keras

from keras_models.architectures import published
from keras_models.architectures.names import AS_IS, FAMILIES, HUB, PUBLISHED, Name
from keras_models.architectures.spec import ModelSpec
from keras_models.base import trust
from keras_models.base.errors import InputError
from keras_models.core import checks
from keras_models.core.random import seeded
from keras_models.core.topology import library_of, require_one_output
from keras_models.importing import surgery, user_function
from keras_models.preprocessing.encoders import Encoder, WindowEncoder
from keras_models.tasks.registry import TASKS, build_task
from pipelines.data.dataset import Dataset
from pipelines.loading.hub import Published
from pipelines.options.training import TrainOptions
from tfx_artifacts.store import keras_files

_log = logging.getLogger("fedweave")
_IMAGES = [{"input": "inputs", "type": "image", "shape": [32, 32, 3]}]
_SIGNALS = [{"input": "inputs", "type": "array", "shape": [128, 3], "mean": 0.0, "scale": 1.0}]
_TEXT = [{"input": "text", "type": "text"}]


def load_model(spec: ModelSpec, options: TrainOptions) -> tuple[ModelSpec, keras.Model]:
    """Returns `spec`, completed with all that is needed to rebuild the model, and the model."""
    name = Name.parse(spec.name)
    if name.kind == "built_in":
        return spec, spec.build(options.seed)
    if name.is_own:
        source, spec = own_model(name, spec, options)
        return spec, with_weights_of(source, spec, options.seed, name.base)
    files = Published(name.base)
    spec = dataclasses.replace(spec, config=files.architecture)
    model = spec.build(options.seed)  # first, so that one that does not fit is not downloaded
    tensors, checksum = files.weights()
    published.fill(model, tensors, name.base)
    return dataclasses.replace(spec, config={**files.architecture, "sha256": checksum}), model


def for_task(spec: ModelSpec, settings: dict[str, Any] | None) -> ModelSpec:
    """Adds a task's settings to those that the encoder has put in `spec`."""
    return dataclasses.replace(spec, task={**(settings or {}), **(spec.task or {})} or None)


def own_model(name: Name, spec: ModelSpec, options: TrainOptions) -> tuple[keras.Model, ModelSpec]:
    """Returns a user's model, with one input, and `spec` with its config and pixel range."""
    trust.require_trusted(name.base)
    if name.kind == "file":
        model, config, compiled = keras_files.read(Path(name.base))
        checks.warn_of_own_training(model, name.base, compiled=compiled)
        require_one_output(model)
    else:
        with seeded(options.seed):
            model, config = user_function.call(name.base, spec.arguments)
    checks.check_layers(model)
    pixels = options.pixels if len(spec.input_shape) == 3 else "centred"
    if not pixels:
        pixels = surgery.usual_pixels(surgery.main_branch(model), spec.input_shape)
        _log.info("%s gets pixels from %s (--pixels).", name.base, surgery.PIXEL_RANGES[pixels])
    config = {**config, "library": library_of(model).__name__}
    spec = dataclasses.replace(spec, pixels=pixels, config=config)
    joined, others = spec.with_one_input(model), len(model.inputs) - bool(spec.table_width)
    if not others:
        _log.warning(
            "%s has one input, so it does not read the table's columns. For those, give it a "
            "second input of %d values.",
            name.base,
            spec.table_width,
        )
    elif others > 1:
        _log.info(
            "The inputs of %s share the table's values in order, not by name: the numbers, their "
            "flags for missing cells, and then the categories.",
            name.base,
        )
    return joined, spec


def with_weights_of(source: keras.Model, spec: ModelSpec, seed: int, origin: str) -> keras.Model:
    """Builds `spec`'s model with the weights of `source`, except in a head that does not fit."""
    model = spec.build(seed)
    theirs, ours = (tuple(m.outputs[0].shape[1:]) for m in (source, model))
    task = build_task(spec.task, spec.classes)
    is_barred = not (task.keeps_own_head or surgery.has_head_for(source, task))
    new_head = not (spec.name.startswith(AS_IS) or task.has_masks) and (theirs != ours or is_barred)
    surgery.copy_weights(
        surgery.replace_head(source, task, seed) if new_head else source, model, origin
    )
    if new_head and is_barred:
        _log.info("%s gets a new head, for %s.", origin, task.kind)
    elif new_head:
        _log.info("%s does not give %d outputs, so it gets a new head.", origin, spec.classes)
    elif ours == (1,) and spec.classes == 2 and not spec.name.startswith(AS_IS):
        _log.info("%s has one output, which is read as the second class's probability.", origin)
    return model


def models(data: str | PathLike[str] | None = None) -> dict[str, Any]:
    """Lists the named models with their sizes. It downloads nothing.

    Args:
        data: A dataset's folder. If it is given, only the models that fit it are listed.

    Returns:
        The `built_in` and the `pretrained` models, and what their sizes are `sized_for`.
    """
    dataset = Dataset(Path(data)) if data else None
    classes = len(dataset.classes) if dataset else 10
    encoder = Encoder(dataset.features if dataset else _IMAGES)
    encoders: dict[str, Encoder] = {}
    if not dataset:
        encoders = {"text": Encoder(_TEXT), "signals": Encoder(_SIGNALS)}
        encoders["next tokens"] = WindowEncoder(_TEXT)
    if dataset and dataset.task.reads_windows:
        encoder = WindowEncoder(dataset.features)
    built_in = []
    for name, family in FAMILIES.items():
        spec = encoders.get(family.takes, encoder).spec_of(name, classes)
        if dataset:
            spec = for_task(spec, dataset.task.model_settings(None))
        elif family.takes == "masks":
            kind = next(kind for kind, task in TASKS.items() if task.has_masks)
            spec = for_task(spec, {"kind": kind, **TASKS[kind].input_settings(_IMAGES[0])})
        try:
            size = spec.build().count_params()
        except InputError:  # it does not fit
            continue
        usual = "-".join(map(str, (name, *family.usual)))
        built_in.append(
            {"name": name, "takes": family.takes, "parameters": size, "in_full": usual}
            | {"numbers": family.numbers}
        )
    fitting = {model["takes"] for model in built_in}
    return {
        "sized_for": str(data) if data else "10 classes, and 32×32×3, 128×3 or 128 tokens",
        "built_in": built_in,
        "pretrained": [
            {"name": name, "takes": takes, "parameters": size, "in_full": HUB + repository}
            for name, (repository, takes, size) in PUBLISHED.items()
            if takes in fitting
        ],
    }
