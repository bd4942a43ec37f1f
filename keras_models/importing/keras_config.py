"""Builds a Keras model from its JSON config, without running any code that the config names."""

import copy
import json
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import keras
import numpy as np

from keras_models.base.errors import InputError, one_line
from keras_models.core.keras_compat import operation_named, sharing_objects
from keras_models.core.topology import library_of

_BUILT_IN = re.compile(
    r"(tf_)?keras(\.(layers|initializers|regularizers|constraints|mixed_precision)(\.\w+)*"
    r"|\.src\.(engine\.(functional|sequential|base_layer)|layers\.core\.tf_op_layer)"  # Keras 2
    r"|\.src\.(models\.(functional|sequential)|ops\.(core|linalg|math|nn|numpy)))?"  # Keras 3
)
_CODE = {"Lambda", "TensorFlowOpLayer", "ClassMethod", "__lambda__", "__typespec__", "function"}
_CODE |= {"TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
_FILE_READERS = ("StringLookup", "IntegerLookup", "TextVectorization")  # of their vocabularies
# Keras 2's layers for a TensorFlow function, as in `x + y`, and the functions that only compute.
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|__operators__)\.[a-z][a-z0-9_]*|cast|clip_by_value|concat"
    r"|expand_dims|identity|reshape|shape|split|squeeze|stack|transpose)"
)
ADVICE = "Save the whole model with model.save('name.keras'), or pass a MODULE:FUNCTION."


def to_config(model: keras.Model) -> dict[str, Any]:
    library = library_of(model)
    with sharing_objects(library):
        serialized = library.saving.serialize_keras_object(model)
    config = json.loads(json.dumps(serialized, default=lambda array: np.asarray(array).tolist()))
    config.pop("compile_config", None)
    return config


def from_config(
    config: dict[str, Any], library: ModuleType, origin: object, *, listed_lookups: bool = False
) -> keras.Model:
    """Builds the model with `library`, the Keras that wrote the config. Errors name `origin`."""
    require_built_in(config, origin, listed_lookups=listed_lookups)
    try:
        with sharing_objects(library):
            # Some layers remove keys from the config that they are given.
            return library.saving.deserialize_keras_object(copy.deepcopy(config), safe_mode=True)
    except Exception as error:  # Keras raises many kinds for one cause
        raise unloadable(origin, error) from None


def name_operations(config: dict[str, Any]) -> dict[str, type]:
    """Renames each op in the config of Keras 3's `.h5` files, and returns them by their new names.
    That format names no modules, so Keras would take the op of `x + y` for the layer `Add`."""
    operations = {}
    for entry in _objects(config):
        is_op = "inbound_nodes" in entry and "trainable" not in entry["config"]
        if is_op and (kind := operation_named(entry["class_name"])):
            entry["class_name"] += "Operation"
            operations[entry["class_name"]] = kind
    return operations


def unloadable(origin: object, error: Exception) -> InputError:
    """Turns an error of Keras's loading into a message for the user."""
    if unknown := re.search(r"Unknown [\w ]+: '?([\w>.]*\w)", str(error)):  # in an .h5 file
        return _custom_code_error(origin, unknown[1])
    cause = one_line(str(error).rpartition("Exception encountered:")[2], 200)
    return InputError(f"Keras can't load {origin} ({type(error).__name__}: {cause}). {ADVICE}")


def require_built_in(
    config: dict[str, Any], origin: object, *, listed_lookups: bool = False
) -> None:
    """Raises if the config names anything that would run code or read a file. `listed_lookups`
    allows a lookup layer whose vocabulary is a list in the config, and so is no path."""
    for entry in _objects(config):
        kind, module = entry["class_name"], str(entry.get("module") or "keras")
        if kind in _FILE_READERS and not (
            listed_lookups and isinstance(entry["config"].get("vocabulary"), list)
        ):
            raise InputError(
                f"{origin} has a {kind}. Remove it: fedweave encodes text and categories itself."
            )
        if kind in _OP_LAYERS and not _ARITHMETIC.fullmatch(str(entry["config"]["function"])):
            raise _custom_code_error(origin, f"call of tf.{entry['config']['function']}")
        if kind in _CODE or not (kind.isidentifier() and _BUILT_IN.fullmatch(module)):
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
