"""A loss of the user's own: one of Keras's, `module:function`, or a function."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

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
    if ":" not in name:
        helpers = ("Loss", "Reduction", "get", "serialize", "deserialize")
        losses = vars(tf.keras.losses) | vars(keras.losses)  # the first has short names, as `mse`
        known = [key for key in sorted(losses) if key[0] != "_" and key not in helpers]
        return losses[check_choice("loss", name, known)]
    require_trusted(name)
    path, sys.path = sys.path, [*sys.path, str(Path.cwd())]
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code
        raise InputError(
            f"Can't import the loss {name} ({type(error).__name__}: {error}). It must be "
            "importable from here."
        ) from error
    finally:
        sys.path = path
