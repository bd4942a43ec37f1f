"""Turns a subclassed model, or a Sequential one without an input, into a functional model."""

import contextlib
import inspect
import logging

import keras
import numpy as np
import tensorflow as tf

from keras_models.core.keras_compat import callable_losses, inherit_training, is_keras_2, patched
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.topology import Symbolic, library_of


def wrap(model: keras.Model, x: Symbolic) -> keras.Model:
    """Keeps the model as one layer. That is always exact, but it hides the model's head."""
    call = model.call

    def in_scope(*arguments: object, **keywords: object) -> object:
        # Keras 3 names a layer after its class, and a graph's first scope can't begin with `_`.
        with tf.name_scope("model"):
            return call(*arguments, **keywords)

    with contextlib.nullcontext() if is_keras_2(model) else patched(model, call=in_scope):
        return library_of(model).Model(x, model(x))


def unroll(model: keras.Model, x: Symbolic) -> keras.Model:
    """Records the layers that one run of `call` joins, leaving `training` to be set later."""
    asks = "training" in inspect.signature(model.call).parameters
    unrolled = library_of(model).Model(x, model.call(x, **({"training": None} if asks else {})))
    inherit_training(unrolled)
    for loss in callable_losses(model):
        unrolled.add_loss(loss)
    return unrolled


def unrolls_exactly(model: keras.Model, x: Symbolic) -> bool:
    """Compares both forms on a few rows, in training and in inference. They differ if `call`
    branches on `training`, adds a loss or uses weights of the model itself."""
    whole = Network(wrap(model, x))
    logger = logging.getLogger("tensorflow")  # Keras warns of weights that unrolling loses
    with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        unrolled = Network(unroll(model, x))
        if set(map(id, whole.model.weights)) == set(map(id, unrolled.model.weights)):
            return all(
                np.allclose(_outcome(whole, seed), _outcome(unrolled, seed), 1e-5, 1e-7)
                for seed in (None, derive_seed(0))
            )
    return False


def _outcome(network: Network, seed: tf.Tensor | None) -> np.ndarray:
    output = network(network.get_weights(), network.example_rows(), seed)
    return np.append(output.logits, output.penalty)
