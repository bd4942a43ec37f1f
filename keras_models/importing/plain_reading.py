"""Rebuilds a user's model whose spec says `plain_reading`, so that its stored weights fit.

Such a model was trained as the bare chain of layers from its input to its output. The changes here
make `Network` read it in the same way.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_models.core import checks, layer_patches
from keras_models.core.keras_compat import all_layers
from keras_models.core.topology import library_of


def fitted(model: keras.Model, fit: Callable[[keras.Model], keras.Model], name: str) -> keras.Model:
    """Returns `fit(model)`, with the weights and the features that it was trained with.

    Args:
        model: The user's model, as its config or function gives it.
        fit: Adapts a model to the dataset's inputs and outputs.
        name: The model's name, for the message.
    """
    checks.warn_once(
        f"{name} was trained by a release that ignored add_loss, and that took probabilities for "
        "logits unless they came straight from a softmax activation. Both now work as in Keras. "
        "If the model has either, its probabilities and any further training differ."
    )
    library = library_of(model)
    for layer in filter(layer_patches.is_adapted, all_layers(model)):
        _ignore_adapted_statistics(layer)
    outputs = model.outputs[0]
    if tuple(outputs.shape[1:]) == (1,):  # it was not read as a classifier of two classes
        outputs = library.layers.Rescaling(1.0, name="plain_number")(outputs)
    bare = library.Model(model.inputs[0], outputs)
    result = fit(bare)
    # The layers that only a loss uses were stored with a model that needed no change.
    if result is bare and outputs is model.outputs[0]:
        result = fit(model)
    vars(result)["fedweave_head"] = [layer for layer in result.layers if layer.weights][-1]
    return result


def _ignore_adapted_statistics(layer: keras.layers.Layer) -> None:
    """Makes a `Normalization` keep the mean and variance that it was built with."""
    del vars(layer)["adapt_mean"]  # the variable stays among its weights
    layer.count._dtype = tf.float32  # so that it is sorted with the mean and the variance
    # A .keras file would apply the statistics, so the layer must not pass for a built-in one.
    layer.__class__ = type("FixedNormalization", (type(layer),), {"__module__": __name__})
