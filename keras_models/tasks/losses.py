"""A loss of the user's own: one of Keras's, `module:function`, or a function."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from keras_models.base.errors import InputError, check_choice
from keras_models.core.keras_compat import patched
from keras_models.importing.trust import require_trusted

LossFn = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
Loss = str | LossFn


def resolve_loss(loss: Loss) -> LossFn:
    """Returns the function that `loss` names. A `Loss` object is taken without its reduction."""
    found = _named(loss) if isinstance(loss, str) else loss
    made: keras.losses.Loss = found() if inspect.isclass(found) else found
    return made.call if hasattr(made, "reduction") else made


def keras_name(function: LossFn) -> str | None:
    """Returns the name of one of Keras's losses, such as `huber`, and None for any other."""
    inner = getattr(getattr(function, "__self__", None), "fn", function)
    is_keras = getattr(inner, "__module__", "").startswith(("keras.", "tf_keras."))
    return inner.__name__ if is_keras else None


def takes_logits(function: LossFn) -> bool:
    """Tells whether one of Keras's losses takes logits, where the others take probabilities."""
    settings: dict[str, bool] = getattr(getattr(function, "__self__", None), "get_config", dict)()
    return "hinge" in (keras_name(function) or "") or settings.get("from_logits", False)


def _named(name: str) -> LossFn:
    if ":" not in name:
        helpers = ("Loss", "Reduction", "get", "serialize", "deserialize")
        found = vars(tf.keras.losses) | vars(keras.losses)  # the first has short names, as `mse`
        known = [one for one in sorted(found) if one[0] != "_" and one not in helpers]
        return found[check_choice("loss", name, known)]
    require_trusted(name)
    try:
        with patched(sys, path=[*sys.path, str(Path.cwd())]):
            return pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code
        raise InputError(
            f"Can't import the loss {name} ({type(error).__name__}: {error}). It must be "
            "importable from here."
        ) from error
