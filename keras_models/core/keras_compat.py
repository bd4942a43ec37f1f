"""Every use of Keras's private API. Check each one when the pinned version changes."""

import contextlib
import itertools
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving import serialization_lib
from tensorflow.python.autograph.core import ag_ctx

from keras_models.core.tensorflow_compat import check_version, variable_as_tensor

check_version("keras", keras.__version__)
# Held while a model's variables or layers are patched. That happens only while a graph is traced,
# so finished graphs still run in parallel. There is one lock because models can share layers.
LOCK = threading.RLock()


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def own_weights(layer: keras.layers.Layer, *, trainable_only: bool = False) -> list[tf.Variable]:
    """Returns a layer's weights without its sublayers', in an order that freezing keeps."""
    return [*layer._trainable_weights, *(() if trainable_only else layer._non_trainable_weights)]


def all_outputs(layer: keras.layers.Layer) -> list[Any]:
    """Returns the symbolic outputs of every call of `layer`."""
    return tf.nest.flatten([node.outputs for node in layer._inbound_nodes])


def input_in(model: keras.Model, layer: keras.layers.Layer) -> Any:
    """Returns the symbolic input of `layer`'s last call in `model`, not in any other model."""
    own = {id(node) for nodes in model._nodes_by_depth.values() for node in nodes}
    return [node for node in layer._inbound_nodes if id(node) in own][-1].input_tensors


def output_layer(model: keras.Model) -> keras.layers.Layer:
    return model.outputs[0]._keras_history.layer


def is_subclassed(layer: keras.layers.Layer) -> bool:
    """Says whether `layer` is a model whose layers are joined by its own `call`."""
    return hasattr(layer, "train_step") and not layer._is_graph_network


def symbolic_losses(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the layers that `model.add_loss(tensor)` made. Each one's input is a loss."""
    return [layer for layer in model.layers if type(layer).__name__ == "AddLoss"]


def callable_losses(layer: keras.layers.Layer) -> list[Callable[[], tf.Tensor | None]]:
    """Returns a layer's weight regularizers and `add_loss` functions, without its sublayers'."""
    return list(layer._callable_losses)


@contextlib.contextmanager
def collecting_losses(model: keras.Model) -> Iterator[list[tf.Tensor]]:
    """Yields a list that holds, after the block, the losses of the model's call in it.
    `model.losses` would also hold tensors of earlier calls, from other graphs."""
    added: list[Any] = []
    losses: list[tf.Tensor] = []
    replaced = {
        "add_loss": lambda value, **_: added.extend(tf.nest.flatten(value)),
        "add_metric": lambda *_, **__: None,  # it would create variables
    }
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            stack.enter_context(patched(layer, **replaced))
            added += callable_losses(layer)
        yield losses
    for loss in (one() if callable(one) else one for one in added):
        if loss is not None:
            loss = tf.cast(loss, tf.float32)
            losses.append(loss if loss.shape.rank == 0 else tf.reduce_sum(loss))


@contextlib.contextmanager
def using_adapted_statistics(model: keras.Model) -> Iterator[None]:
    """Makes each `Normalization` read its weights. It normally reads copies that `adapt` made."""
    with contextlib.ExitStack() as stack:
        for layer in filter(is_adapted, all_layers(model)):
            copies = {"mean": layer.adapt_mean, "variance": layer.adapt_variance}
            reshaped = {
                name: tf.reshape(one, layer._broadcast_shape) for name, one in copies.items()
            }
            stack.enter_context(patched(layer, **reshaped))
        yield


def is_adapted(layer: keras.layers.Layer) -> bool:
    return hasattr(layer, "adapt_mean")


def logits_of(outputs: tf.Tensor) -> tf.Tensor:
    """Returns the input of the softmax activation that made `outputs`, or else `outputs`."""
    return getattr(outputs, "_keras_logits", outputs)


@contextlib.contextmanager
def using_weights(pairs: Iterable[tuple[tf.Variable, Any]]) -> Iterator[None]:
    """Makes each variable stand for its value while a model is traced. Keras 2 has no stateless
    call, and TFF's `functional_model_from_keras` refuses batch norm."""
    with LOCK, contextlib.ExitStack() as stack:
        for variable, value in pairs:
            stack.enter_context(variable_as_tensor(variable, tf.convert_to_tensor(value)))
        yield


@contextlib.contextmanager
def using_seeds(model: keras.Model, seed_of: Callable[[int], tf.Tensor]) -> Iterator[None]:
    """Gives the model's n-th random draw `seed_of(n)`. Keras's stateless mode repeats one mask."""
    draws = itertools.count()
    stateless = {
        "_rng_type": "stateless",
        "_built": True,
        "make_seed_for_stateless_op": lambda: seed_of(next(draws)),
    }
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if hasattr(layer, "_random_generator"):
                stack.enter_context(patched(layer._random_generator, **stateless))
        yield


@contextlib.contextmanager
def without_keras_seed() -> Iterator[None]:
    """Hides the generator that `keras.utils.set_random_seed` made, so that unseeded initializers
    draw their seeds from Python's."""
    with contextlib.ExitStack() as stack:
        for library in ("keras", "tf_keras"):
            if backend := sys.modules.get(f"{library}.src.backend"):
                stack.enter_context(patched(backend._SEED_GENERATOR, generator=None))
        yield


@contextlib.contextmanager
def without_tf_keras() -> Iterator[None]:
    """Makes a config name only classes of `keras`. Importing `tf_keras` takes over their public
    names, and a functional model that mixes both libraries never finishes loading."""

    def own(name: str, registered: str | None, module: str | None, **more: object) -> object:
        found = retrieve(name, registered, module and module.removeprefix("tf_"), **more)
        if found.__module__.startswith("tf_keras."):
            return pkgutil.resolve_name(f"{found.__module__.removeprefix('tf_')}:{found.__name__}")
        return found

    with LOCK:
        retrieve = serialization_lib._retrieve_class_or_fn
        with patched(serialization_lib, _retrieve_class_or_fn=own):
            yield


def with_autograph() -> contextlib.AbstractContextManager[object]:
    """Lets Keras convert an `if` or a loop on tensors in a user's layer, as it does under `fit`."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)


def computing_in(
    layer: keras.layers.Layer, dtype: tf.DType, **attributes: object
) -> contextlib.AbstractContextManager[None]:
    """Patches `attributes` into a layer, and makes it accept inputs of `dtype`."""
    return patched(layer, _compute_dtype_object=dtype, **attributes)


@contextlib.contextmanager
def patched(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes for the length of the block, bypassing Keras's attribute tracking."""
    current = vars(target)
    original = {name: current[name] for name in attributes if name in current}
    current.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - original.keys():
            del current[name]
        current.update(original)
