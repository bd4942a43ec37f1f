"""Loads a named model with its weights: published ones, the user's, or random ones."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from keras_models.architectures.names import AS_IS, Name
from keras_models.architectures.spec import ModelSpec
from keras_models.core.random import seeded
from keras_models.importing import pretrained, surgery, user_function
from pipelines.loading.hub import Published
from pipelines.options.training import TrainOptions
from tfx_artifacts.store import keras_files

_log = logging.getLogger("fedweave")


def load_model(spec: ModelSpec, options: TrainOptions) -> tuple[ModelSpec, Any]:
    """Returns `spec`, completed with all that is needed to rebuild the model, and the model."""
    name = Name.parse(spec.name)
    if name.kind == "built_in":
        return spec, spec.build(options.seed)
    if name.is_own:
        source, spec = own_model(name, spec, options)
        return spec, with_weights_of(source, spec, options.seed, name.base)
    published = Published(name.base)
    spec = dataclasses.replace(spec, config=published.architecture)
    model = spec.build(options.seed)  # first, so that one that does not fit is not downloaded
    tensors, checksum = published.weights()
    pretrained.fill(model, tensors, name.base)
    return dataclasses.replace(spec, config={**published.architecture, "sha256": checksum}), model


def own_model(name: Name, spec: ModelSpec, options: TrainOptions) -> tuple[Any, ModelSpec]:
    """Returns a user's model unchanged, and `spec` with the model's config and pixel range."""
    if name.kind == "file":
        model, config = keras_files.load(Path(name.base)), keras_files.read_config(Path(name.base))
    else:
        with seeded(options.seed):
            model = user_function.call(name.base, spec.arguments)
            config = user_function.describe(model)
    pixels = options.pixels if len(spec.input_shape) == 3 else "centred"
    if not pixels:
        pixels = surgery.usual_pixels(model)
        _log.info("%s gets pixels from %s (--pixels).", name.base, surgery.PIXEL_RANGES[pixels])
    return model, dataclasses.replace(spec, pixels=pixels, config=config)


def with_weights_of(source: Any, spec: ModelSpec, seed: int, origin: str) -> Any:
    model = spec.build(seed)
    new_head = not (spec.name.startswith(AS_IS) or surgery.is_classifier(source, spec.classes))
    surgery.copy_weights(
        surgery.replace_head(source, spec.classes, seed) if new_head else source, model, origin
    )
    if new_head:
        _log.info("%s does not give %d classes, so it gets a new head.", origin, spec.classes)
    return model
