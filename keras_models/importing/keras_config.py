"""Builds a Keras model from its JSON config, without running any code that the config names."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_models.base.errors import InputError
from keras_models.core.keras_compat import without_tf_keras
from keras_models.core.topology import library_of

_MODULES = ("layers", "initializers", "regularizers", "constraints", "mixed_precision")
_INTERNAL_MODULES = {
    f"keras.src.{name}" for name in ("engine.functional", "engine.sequential", "engine.base_layer")
} | {"keras.src.layers.core.tf_op_layer"}
_CODE = ("Lambda", "TensorFlowOpLayer", "ClassMethod", "__lambda__", "function")
_FILE_READERS = ("StringLookup", "IntegerLookup", "TextVectorization")  # of their vocabularies
# Layers that stand for a TensorFlow function, as `x + y` does, and the functions that only compute.
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|__operators__)\.[a-z][a-z0-9_]*|cast|clip_by_value|concat"
    r"|expand_dims|identity|reshape|shape|split|squeeze|stack|transpose)"
)
ADVICE = "Save the whole model with model.save('name.keras'), or pass a MODULE:FUNCTION."


def to_config(model: keras.Model) -> dict[str, Any]:
    serialized = library_of(model).saving.serialize_keras_object(model)
    config = json.loads(json.dumps(serialized, default=lambda one: np.asarray(one).tolist()))
    config.pop("compile_config", None)
    return config


@without_tf_keras()
def from_config(config: dict[str, Any], origin: object) -> keras.Model:
    _require_built_in(config, origin)
    try:
        # Some layers remove keys from the config that they are given.
        return keras.saving.deserialize_keras_object(copy.deepcopy(config), safe_mode=True)
    except Exception as error:  # Keras raises many kinds for one cause
        raise unloadable(origin, error) from None


@without_tf_keras()
def from_hdf5_config(config: dict[str, Any], origin: object) -> keras.Model:
    """Does the same for the older format of `.h5` files, which names no modules."""
    _require_built_in(config, origin)
    try:
        return keras.models.model_from_json(json.dumps(config))
    except ValueError as error:
        if unknown := re.search(r"Unknown [\w ]+: '?([\w>.]*\w)", str(error)):
            raise _custom_code_error(origin, unknown[1]) from None
        raise


def unloadable(origin: object, error: Exception) -> InputError:
    cause = " ".join(str(error).rpartition("Exception encountered:")[2].split())[:200].rstrip(".")
    return InputError(f"Keras can't load {origin} ({type(error).__name__}: {cause}). {ADVICE}")


def without_forced_training(config: Any) -> Any:
    """Removes `training=True` from every call of a layer. Version 1 runs stored it for a subclassed
    model whose `call` had that default, which made their predictions random."""
    if isinstance(config, dict):
        kept = {key: one for key, one in config.items() if key != "training" or one is not True}
        return {key: without_forced_training(one) for key, one in kept.items()}
    return [*map(without_forced_training, config)] if isinstance(config, list) else config


def _require_built_in(config: dict[str, Any], origin: object) -> None:
    for entry in _objects(config):
        kind, module = entry["class_name"], str(entry.get("module") or "keras").removeprefix("tf_")
        public = module.split(".")[:2] in (["keras"], *(["keras", name] for name in _MODULES))
        if kind in _FILE_READERS:
            raise InputError(
                f"{origin} has a {kind}. Remove it: fedweave encodes text and categories itself."
            )
        if kind in _OP_LAYERS and not _ARITHMETIC.fullmatch(str(entry["config"]["function"])):
            raise _custom_code_error(origin, f"call of tf.{entry['config']['function']}")
        if kind in _CODE or not (public or module in _INTERNAL_MODULES):
            raise _custom_code_error(origin, kind)


def _custom_code_error(origin: object, what: str) -> InputError:
    return InputError(
        f"{origin} has a {what}, which would run code. Use built-in layers, or load it in a "
        "function of yours and pass that as MODULE:FUNCTION."
    )


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _objects(child)
