"""Refuses, or warns of, whatever in a Keras model would not work as it does under `fit`."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import tensorflow as tf

from keras_models.base.errors import InputError, one_line
from keras_models.core.keras_compat import all_layers, bare_operations, own_weights
from keras_models.core.topology import library_of

_log = logging.getLogger("fedweave")
_TRUSTED_MODULES = ("keras.", "tf_keras.", "keras_models.")
_LIBRARIES = ("keras.", "tf_keras.", "tensorflow.")
_DENSE_LAYERS = {"Functional", "Sequential", "InputLayer", "Dense", "Activation", "ReLU", "Softmax"}
_DENSE_LAYERS |= {"Flatten", "Reshape", "Add", "Concatenate", "Rescaling", "Normalization"}
_IMAGE_LAYERS = {"Conv1D", "Conv2D", "SlicedConv2D", "ZeroPadding1D", "ZeroPadding2D", "Dropout"}
_IMAGE_LAYERS |= {"BatchNormalization", "GroupNorm", "GroupNormalization", "LayerNormalization"}
_IMAGE_LAYERS |= {
    f"{kind}Pooling{rank}D" for kind in ("Max", "Average", "GlobalAverage") for rank in (1, 2)
}
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_CALLED_LAYER = re.compile(r"when calling (?:layer ['\"])?([^'\"\s]+?)(?:['\"]|\.call)")
_UNSEEDED_OP = re.compile(r"Random[A-Z]\w+|Multinomial|(Parameterized)?TruncatedNormal")


def exempt(model: keras.Model) -> None:
    """Exempts the layers of a model that was trained without these checks, so that it opens."""
    for layer in all_layers(model):
        vars(layer)["fedweave_exempt"] = True


def is_exempt(model: keras.Model) -> bool:
    return any(hasattr(layer, "fedweave_exempt") for layer in all_layers(model))


def check_layers(model: keras.Model) -> None:
    """Raises for a layer that federated training can't support."""
    for layer in all_layers(model)[1:]:
        weights = own_weights(layer)
        if isinstance(layer, library_of(model).Model) and not weights:
            continue
        if getattr(layer, "stateful", False) and hasattr(layer, "states"):
            _refuse(layer, "keeps a state from batch to batch", "Set stateful=False")
        if hasattr(layer, "get_vocabulary"):
            _refuse(layer, "holds a vocabulary", "Remove it: fedweave encodes text and categories")
        if type(layer).__name__ == "SpectralNormalization":
            _refuse(layer, "overwrites a kernel in each step", "Use a kernel_constraint")
        if getattr(layer, "quantization_mode", None):
            _refuse(layer, "is quantized", "Use the model as it was before `quantize`")
        if weights and layer.compute_dtype != "float32":
            advice = "Build the model in float32; --precision mixed then trains in bfloat16"
            _refuse(layer, f"computes in {layer.compute_dtype}", advice)


def _refuse(layer: keras.layers.Layer, problem: str, advice: str) -> NoReturn:
    raise InputError(
        f"The layer {layer.name!r} ({type(layer).__name__}) {problem}, which federated training "
        f"can't support. {advice}."
    )


def refuse_assignment(model: keras.Model, variable: keras.Variable) -> NoReturn:
    """Raises for a layer that assigns to `variable`, which only an optimizer may change."""
    owners = (layer for layer in all_layers(model) if id(variable) in map(id, own_weights(layer)))
    _refuse(
        next(owners),
        f"has its weight {getattr(variable, 'path', variable.name)} assigned while the model runs",
        "Assign only to non-trainable float32 weights, or use a constraint",
    )


def has_custom_code(model: keras.Model) -> bool:
    """Says whether the model runs any code beyond Keras's layers and ours."""
    return bool(bare_operations(model)) or any(
        type(layer).__name__ in ("Lambda", "TFOpLambda", "TFSMLayer")
        or not type(layer).__module__.startswith(_TRUSTED_MODULES)
        for layer in all_layers(model)
    )


def is_dense(model: keras.Model) -> bool:
    """Says whether the model has only dense layers, and others that treat each row alone."""
    return _has_only(model, _DENSE_LAYERS)


def is_convolutional(model: keras.Model) -> bool:
    """Does what `is_dense` does, but also allows plain convolutions, pooling, norms and dropout."""
    return _has_only(model, _DENSE_LAYERS | _IMAGE_LAYERS) and all(
        getattr(layer, "data_format", "channels_last") == "channels_last"
        and not (type(layer).__name__.startswith("Conv") and layer.groups > 1)
        and not (hasattr(layer, "moving_mean") and tf.nest.flatten(layer.axis) != [-1])
        for layer in all_layers(model)
    )


def _has_only(model: keras.Model, names: set[str]) -> bool:
    return not bare_operations(model) and all(
        type(layer).__module__.startswith(_TRUSTED_MODULES)
        and type(layer).__name__ in names
        and not layer.activity_regularizer
        and getattr(layer, "activation", tf.identity).__module__.startswith(_LIBRARIES)
        for layer in all_layers(model)
    )


def check_graph(model: keras.Model, train_once: Callable[[], object]) -> None:
    """Traces `train_once`, a call of the model in training mode, and inspects its ops."""
    try:
        traced = tf.function(train_once, autograph=False).get_concrete_function()
    except InputError:
        raise
    except Exception as error:  # it is the user's code
        layers = _CALLED_LAYER.findall(str(error))
        causes = re.findall(r"\w+Error: .+", str(error))
        cause = causes[-1] if causes else f"{type(error).__name__}: {error}"
        raise InputError(
            f"Can't trace {f'the layer {layers[-1]!r}' if layers else 'the model'} as a graph "
            f"({one_line(cause, 300)}). Write its call with Keras or TensorFlow ops only."
        ) from error
    if outside := [repr(variable.name) for variable in traced.variables]:
        raise InputError(
            f"The model uses the variable {outside[0]}, which is not among its weights, so it "
            "can't be sent to clients. Create it with a layer's add_weight."
        )
    for node in all_nodes(traced):
        if node.op in PYTHON_OPS:
            raise InputError(
                f"The model calls Python at {_place(model, node.name)}, which can't be sent to "
                "clients or exported. Use TensorFlow ops there."
            )
        if _UNSEEDED_OP.fullmatch(node.op):
            warn_once(
                f"The model draws random numbers at {_place(model, node.name)} that don't follow "
                "the seed, so this run can't be repeated exactly. Keras's own Dropout and noise "
                "layers do follow it."
            )


def all_nodes(function: tf.types.experimental.ConcreteFunction) -> list[Any]:
    """Lists the ops of a traced function, and of the functions that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for called in graph.library.function for node in called.node_def)]


def _place(model: keras.Model, op_name: str) -> str:
    kinds = {layer.name: type(layer).__name__ for layer in all_layers(model)}
    scopes = [kinds[scope] for scope in op_name.split("/") if scope in kinds]
    return f"a {scopes[-1]} layer" if scopes else repr(op_name)


def warn_of_own_training(model: keras.Model, origin: str, *, compiled: bool = False) -> None:
    """Says that a model's `compile` and its own training step are ignored."""
    if compiled or getattr(model, "loss", None):
        warn_once(
            f"{origin} was compiled, but its loss and optimizer are not used. Clients train on the "
            "task's loss plus the model's penalties, with the run's optimizer."
        )
    for layer in all_layers(model):
        for method in ("train_step", "compute_loss") if hasattr(layer, "train_step") else ():
            if not getattr(type(layer), method).__module__.startswith(_TRUSTED_MODULES):
                warn_once(
                    f"{type(layer).__name__}.{method} is not used: clients run only its call."
                )


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning once in a process, since a run builds its model many times."""
    _log.warning("%s", message)
