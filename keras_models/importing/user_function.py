"""Users' own models as `package.module:function`. Naming one runs it, as any Python would."""

import contextlib
import inspect
import logging
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from keras_models.base.errors import InputError, one_line
from keras_models.core import checks
from keras_models.core.keras_compat import all_layers, callable_losses, patched
from keras_models.core.topology import Symbolic, has_inputs, library_of, require_one_output
from keras_models.importing import keras2_imports, keras_config, subclassed

_log = logging.getLogger("fedweave")
_PACKAGE = Path(__file__).parents[1]


def call(name: str, arguments: dict[str, Any]) -> tuple[keras.Model, dict[str, Any]]:
    """Calls the function `name` with those of `arguments` that it takes.

    Also returns the model's Keras config, if that can rebuild it from built-in layers, so that a
    run never needs the function again. Otherwise it returns what `rebuild` needs.
    """
    with _reporting_errors(name, arguments):
        model, whole = _model_from(pkgutil.resolve_name(name), name, arguments), False
        checks.warn_of_own_training(model, name)
        if not has_inputs(model):
            x = _input(model, arguments)
            whole = not subclassed.unrolls_exactly(model, x)
            model = (subclassed.wrap if whole else subclassed.unroll)(model, x)
    require_one_output(model)
    if whole:
        _log.info("%s is used as one layer, so its outputs stand in for its features.", name)
    with contextlib.suppress(InputError, NotImplementedError, TypeError, ValueError):
        config = keras_config.to_config(model)
        if _outline(keras_config.from_config(config, library_of(model), name)) == _outline(model):
            return model, config
    return model, {"shapes": _shapes(model), "whole": whole}


def rebuild(
    name: str, arguments: dict[str, Any], described: dict[str, Any], library: str | None
) -> keras.Model:
    """`library` is the one that the model was trained with. None stands for Keras 2.14."""
    with _reporting_errors(name, arguments):
        resolve = pkgutil.resolve_name if library else keras2_imports.resolve_name
        model = _model_from(resolve(name), name, arguments)
        _require_library(model, library or "tf_keras", name)
        if not has_inputs(model):
            convert = subclassed.wrap if described.get("whole") else subclassed.unroll
            model = convert(model, _input(model, arguments))
    require_one_output(model)
    if _shapes(model) != described["shapes"]:
        raise InputError(f"{name} no longer gives the model that was trained. Restore its code.")
    model.loss = None  # `call` has said that it is not used
    return model


def _require_library(model: keras.Model, library: str, name: str) -> None:
    """Keras 2 and 3 compute some layers differently, so equal shapes are not enough."""
    if library_of(model).__name__ != library:
        line = "import keras" if library == "keras" else "import tf_keras as keras"
        raise InputError(
            f"{name} gives a model of another Keras than the one that was trained. Write "
            f"`{line}` in its code."
        )


def _model_from(function: Callable[..., Any], name: str, arguments: dict[str, Any]) -> keras.Model:
    asked = inspect.signature(function).parameters
    offered = {**arguments, "num_classes": arguments["classes"]}
    model = function(**{key: value for key, value in offered.items() if key in asked})
    if not isinstance(model, library_of(model).Model):
        raise InputError(f"{name} must return a Keras model, not a {type(model).__name__}.")
    return model


def _input(model: keras.Model, arguments: dict[str, Any]) -> Symbolic:
    return library_of(model).Input(arguments["input_shape"])


@contextlib.contextmanager
def _reporting_errors(name: str, arguments: dict[str, Any]) -> Iterator[None]:
    """Runs the user's code, with the current folder on Python's path."""
    try:
        with patched(sys, path=[*sys.path, str(Path.cwd())]):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Can't get a model from {name}: {_summarize(error)}. It must be importable from "
            f"here, and may take {', '.join(arguments)}."
        ) from error


def _outline(model: keras.Model) -> tuple[object, ...]:
    """Lists what a config can lose: shared or frozen weights, and functions given to `add_loss`."""
    weights = [(tuple(one.shape), one.trainable, bool(one.constraint)) for one in model.weights]
    return weights, sum(len(callable_losses(layer)) for layer in all_layers(model))


def _shapes(model: keras.Model) -> list[list[int]]:
    return [list(weight.shape) for weight in model.weights]


def _summarize(error: Exception) -> str:
    """Describes an error on one line, with its last place in the user's files."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((sys.prefix, sys.base_prefix, str(_PACKAGE), "<"))
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {one_line(error, 300)}{where}"
