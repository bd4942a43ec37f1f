"""Gets a user's model from `package.module:function`, which runs the user's code."""

import builtins
import contextlib
import functools
import importlib.util
import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_models.base import live
from keras_models.base.errors import InputError, one_line
from keras_models.base.tff_compat import tensorflow_with_keras_2
from keras_models.core import checks
from keras_models.core.keras_compat import (
    all_layers,
    building_keras_2,
    callable_losses,
    inherit_training,
    is_keras_2,
    patched,
)
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.topology import Symbolic, has_inputs, library_of, require_one_output
from keras_models.importing import keras_config

_log = logging.getLogger("fedweave")
_PACKAGE = Path(__file__).parents[1]


def call(name: str, arguments: dict[str, Any]) -> tuple[keras.Model, dict[str, Any]]:
    """Calls the function `name` with those of `arguments` that it takes.

    Also returns the model's Keras config, if that can rebuild it from built-in layers, so that a
    run never needs the function again. Otherwise it returns what `rebuild` needs.
    """
    with _reporting_errors(name, arguments):
        model, whole = _model_from(live.resolve(name), name, arguments), False
        checks.warn_of_own_training(model, name)
        if not has_inputs(model):
            x = library_of(model).Input(arguments["input_shape"])
            whole = not _unrolls_exactly(model, x)
            model = (_wrap if whole else _unroll)(model, x)
    require_one_output(model)
    if whole:
        _log.info("%s is used as one layer, so its outputs stand in for its features.", name)
    with contextlib.suppress(InputError, NotImplementedError, TypeError, ValueError):
        config = keras_config.to_config(model)
        if _outline(keras_config.from_config(config, library_of(model), name)) == _outline(model):
            return model, config
    return model, {"shapes": _shapes(model), "whole": whole}


def rebuild(
    name: str, arguments: dict[str, Any], described: dict[str, Any], library: str
) -> keras.Model:
    """Calls the function again, and checks that it gives the model that `call` described.

    `library` is the one that the model was trained with: `keras` or `tf_keras`.
    """
    means_keras_2 = described.get("imports_keras_2")
    mended = building_keras_2() if means_keras_2 else contextlib.nullcontext()
    with _reporting_errors(name, arguments), mended:
        resolve = _resolve_with_keras_2 if means_keras_2 else live.resolve
        model = _model_from(resolve(name), name, arguments)
        if library_of(model).__name__ != library:  # Keras 2 and 3 compute some layers differently
            line = "import keras" if library == "keras" else "import tf_keras as keras"
            raise InputError(
                f"{name} gives a model of another Keras than the one that was trained. Write "
                f"`{line}` in its code."
            )
        if not has_inputs(model):
            convert = _wrap if described["whole"] else _unroll
            model = convert(model, library_of(model).Input(arguments["input_shape"]))
    require_one_output(model)
    if _shapes(model) != described["shapes"]:
        raise InputError(f"{name} no longer gives the model that was trained. Restore its code.")
    model.loss = None  # `call` has said that it is not used
    return model


def _model_from(function: Callable[..., Any], name: str, arguments: dict[str, Any]) -> keras.Model:
    asked = inspect.signature(function).parameters
    offered = {**arguments, "num_classes": arguments["classes"]}
    model = function(**{key: value for key, value in offered.items() if key in asked})
    if not isinstance(model, library_of(model).Model):
        raise InputError(f"{name} must return a Keras model, not a {type(model).__name__}.")
    return model


@contextlib.contextmanager
def _reporting_errors(name: str, arguments: dict[str, Any]) -> Iterator[None]:
    """Runs the user's code, with the current folder on Python's path."""
    try:
        with patched(sys, path=[*sys.path, str(Path.cwd())]):
            yield
    except InputError:
        raise
    except Exception as error:
        importable = "" if live.is_name(name) else " must be importable from here, and"
        raise InputError(
            f"Can't get a model from {name}: {_summarize(error)}. It{importable} may take "
            f"{', '.join(arguments)}."
        ) from error


def _outline(model: keras.Model) -> tuple[object, ...]:
    """Lists what a config can lose: shared or frozen weights, and functions given to `add_loss`."""
    weights = [
        (tuple(weight.shape), weight.trainable, bool(weight.constraint)) for weight in model.weights
    ]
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


def _wrap(model: keras.Model, x: Symbolic) -> keras.Model:
    """Keeps a subclassed model as one layer. That is always exact, but it hides the head."""
    call = model.call

    def in_scope(*arguments: object, **keywords: object) -> object:
        # Keras 3 names a layer after its class, and a graph's first scope can't begin with `_`.
        with tf.name_scope("model"):
            return call(*arguments, **keywords)

    with contextlib.nullcontext() if is_keras_2(model) else patched(model, call=in_scope):
        return library_of(model).Model(x, model(x))


def _unroll(model: keras.Model, x: Symbolic) -> keras.Model:
    """Records the layers that one run of `call` joins, leaving `training` to be set later."""
    asks = "training" in inspect.signature(model.call).parameters
    unrolled = library_of(model).Model(x, model.call(x, **({"training": None} if asks else {})))
    inherit_training(unrolled)
    for loss in callable_losses(model):
        unrolled.add_loss(loss)
    return unrolled


def _unrolls_exactly(model: keras.Model, x: Symbolic) -> bool:
    """Compares both forms on a few rows, in training and in inference. They differ if `call`
    branches on `training`, adds a loss or uses weights of the model itself."""
    whole = Network(_wrap(model, x))
    logger = logging.getLogger("tensorflow")  # Keras warns of weights that unrolling loses
    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        unrolled = Network(_unroll(model, x))
        if set(map(id, whole.model.weights)) == set(map(id, unrolled.model.weights)):
            return all(
                np.allclose(_outcome(whole, seed), _outcome(unrolled, seed), 1e-5, 1e-7)
                for seed in (None, derive_seed(0))
            )
    return False


def _outcome(network: Network, seed: tf.Tensor | None) -> np.ndarray:
    output = network(network.get_weights(), network.example_rows(), seed)
    return np.append(output.logits, output.penalty)


def _resolve_with_keras_2(name: str) -> Any:
    """Finds a function whose module means Keras 2 when it imports `keras`."""
    module, _, function = name.partition(":")
    return getattr(_private_copy(module), function)


@functools.cache
def _private_copy(name: str) -> ModuleType:
    """Runs a module once more, with `tf_keras` for its `keras`. Nobody else sees this copy."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.loader):
        raise ModuleNotFoundError(f"No module named {name!r}")
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(
    name: str, globals_: Any = None, locals_: Any = None, parts: Sequence[str] = (), level: int = 0
) -> ModuleType:
    renamed = name if level else re.sub(r"^(tensorflow\.)?keras\b", "tf_keras", name)
    module = builtins.__import__(renamed, globals_, locals_, parts, level)
    binds_tensorflow = name == "tensorflow" or (name.startswith("tensorflow.") and not parts)
    return tensorflow_with_keras_2() if binds_tensorflow else module
