"""Finds a user's loss by its name, and leaves missing targets (NaN) out of losses and sums."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from keras_models.base import live
from keras_models.base.errors import InputError, check_choice
from keras_models.base.lazy import keras, tf
from keras_models.base.trust import require_trusted

LossFn = Callable[["tf.Tensor", "tf.Tensor"], "tf.Tensor"]
Loss = str | LossFn


def resolve_loss(loss: Loss) -> LossFn:
    """Returns the function that `loss` names. A `Loss` object is taken without its reduction."""
    named = _import_loss(loss) if isinstance(loss, str) else loss
    function: keras.losses.Loss = named() if inspect.isclass(named) else named
    return function.call if hasattr(function, "reduction") else function


def keras_name(function: LossFn) -> str | None:
    """Returns the name of one of Keras's losses, such as `huber`, and None for any other."""
    inner = getattr(getattr(function, "__self__", None), "fn", function)
    is_keras = getattr(inner, "__module__", "").startswith(("keras.", "tf_keras."))
    return inner.__name__ if is_keras else None


def takes_logits(function: LossFn) -> bool:
    """Tells whether one of Keras's losses takes logits, where the others take probabilities."""
    settings: dict[str, bool] = getattr(getattr(function, "__self__", None), "get_config", dict)()
    return "hinge" in (keras_name(function) or "") or settings.get("from_logits", False)


def _import_loss(name: str) -> LossFn:
    if ":" not in name and not live.is_name(name):
        helpers = ("Loss", "Reduction", "get", "serialize", "deserialize")
        losses = vars(tf.keras.losses) | vars(keras.losses)  # the first has short names, as `mse`
        known = [key for key in sorted(losses) if key[0] != "_" and key not in helpers]
        return losses[check_choice("loss", name, known)]
    return import_function(name, "loss")


def import_function(name: str, what: str) -> LossFn:
    """Finds a user's `module:function`, also in the current folder, or a `live` one."""
    require_trusted(name)
    path, sys.path = sys.path, [*sys.path, str(Path.cwd())]
    try:
        return live.resolve(name)
    except InputError:
        raise
    except Exception as error:  # importing runs the user's code
        raise InputError(
            f"Can't import the {what} {name} ({type(error).__name__}: {error}). It must be "
            "importable from here."
        ) from error
    finally:
        sys.path = path


def without_missing(
    targets: tf.Tensor, outputs: tf.Tensor, filler: tf.Tensor | float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Puts `filler` for each missing target, and stops the gradient of its output."""
    missing = tf.math.is_nan(targets)
    return tf.where(missing, filler, targets), tf.where(missing, tf.stop_gradient(outputs), outputs)


def mean_by_row(losses: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Averages [rows, outputs] over each row's known targets. Other shapes are left as they are."""
    if losses.shape.rank != 2:
        return losses
    known = ~tf.math.is_nan(targets)
    count = tf.reduce_sum(tf.cast(known, tf.float32), axis=1)
    return tf.math.divide_no_nan(tf.reduce_sum(tf.where(known, losses, 0.0), axis=1), count)


def sum_by_column(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Sums [rows, outputs] over each column's known targets, in float64."""
    values = tf.cast(values, tf.float64)
    return tf.reduce_sum(tf.where(tf.math.is_nan(targets), tf.zeros_like(values), values), axis=0)
