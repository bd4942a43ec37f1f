"""Users' own models as `package.module:function`. Naming one runs it, as any Python would."""

import inspect
import json
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.core.keras_compat import patched
from keras_models.core.network import library_of, require_one_input
from keras_models.importing import keras_config


def call(name: str, arguments: dict[str, Any]) -> Any:
    """Calls the function `name` with those of `arguments` that it takes."""
    try:
        with patched(sys, path=[*sys.path, str(Path.cwd())]):
            function = pkgutil.resolve_name(name)
            asked = inspect.signature(function).parameters
            offered = {**arguments, "num_classes": arguments["classes"]}
            model = function(**{key: value for key, value in offered.items() if key in asked})
        if hasattr(model, "layers") and not model.inputs:  # subclassed, or not yet built
            keras = library_of(model)
            x = keras.Input(arguments["input_shape"])
            model = keras.Model(x, model.call(x))
    except Exception as error:  # it is the user's code
        raise InputError(
            f"Can't get a model from {name}: {_summarize(error)}. It must be importable from "
            f"here, and may take {', '.join(arguments)}."
        ) from error
    require_one_input(model)
    return model


def describe(model: Any) -> dict[str, Any]:
    """Its Keras config if that names only built-in layers, so that a run never needs the function
    again. Otherwise its weights' shapes, for `rebuild`."""
    try:
        config = json.loads(json.dumps(library_of(model).saving.serialize_keras_object(model)))
        config.pop("compile_config", None)
        keras_config.from_config(config, model.name)
    except (InputError, NotImplementedError, TypeError, ValueError):
        return {"shapes": _shapes(model)}
    return config


def rebuild(name: str, arguments: dict[str, Any], described: dict[str, Any]) -> Any:
    model = call(name, arguments)
    if _shapes(model) != described["shapes"]:
        raise InputError(f"{name} no longer gives the model that was trained. Restore its code.")
    return model


def _shapes(model: Any) -> list[list[int]]:
    return [weight.shape.as_list() for weight in model.weights]


def _summarize(error: Exception) -> str:
    """Describes an error on one line, with its last place in the user's files."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)[1:]
        if not frame.filename.startswith((sys.prefix, sys.base_prefix, "<"))
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}{where}"
