"""Builds a Keras model from its JSON config, without running any code that the config names."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_models.base.errors import InputError

_MODULES = ("layers", "initializers", "regularizers", "constraints", "mixed_precision")
_STRUCTURES = ("keras.src.engine.functional", "keras.src.engine.sequential")
_CODE = ("Lambda", "TFOpLambda", "__lambda__", "function")
ADVICE = "Save it with Keras 2.14, as model.save('name.keras')."


def from_config(config: dict[str, Any], origin: object) -> Any:
    for entry in _objects(config):
        module = str(entry.get("module") or "keras").removeprefix("tf_")
        public = module.split(".")[:2] in (["keras"], *(["keras", name] for name in _MODULES))
        if entry["class_name"] in _CODE or not (public or module in _STRUCTURES):
            raise InputError(
                f"{origin} has a {entry['class_name']}, which would run code. Use built-in layers."
            )
    try:
        return keras.saving.deserialize_keras_object(config, safe_mode=True)
    except Exception as error:  # Keras raises many kinds for one cause
        raise unloadable(origin, error) from None


def unloadable(origin: object, error: Exception) -> InputError:
    return InputError(f"Keras can't load {origin} ({type(error).__name__}). {ADVICE}")


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _objects(child)
