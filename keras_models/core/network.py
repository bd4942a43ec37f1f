"""A Keras model as a pure function of its weights.

Graphs built on a `Network` hold no variable. So one model serves any number of experts, one
graph serves every thread at once, and gradients flow through any arithmetic on the weights.
"""

import contextlib
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from keras_models.base.errors import InputError
from keras_models.core.eager import repair_eager_mode
from keras_models.core.precision import lowered
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Weights, specs_of
from keras_models.tasks.base import Task
from keras_models.tasks.classification import Classification

repair_eager_mode()
_INFERENCE_BATCH = 1024
_BATCH_VALUES = 2**24  # in a batch's largest layer, which for a large model means fewer rows
ModelFn = Callable[[], Any]  # returns a built `keras` or `tf_keras` model


class Output(NamedTuple):
    logits: tf.Tensor  # [rows, classes]
    features: tf.Tensor  # [rows, width]: what the extractor hands to the head
    statistics: Tensors  # after this batch
    penalty: tf.Tensor  # the sum of the model's regularisers


class Network:
    """Wraps a classifier with one input. Its last layer with weights is the head.

    A `headless` model is an extractor: its features are its output, pooled if it is an image.
    """

    def __init__(self, model: Any, *, headless: bool = False) -> None:
        require_one_input(model)
        keras = library_of(model)
        tap = model.outputs[0] if headless else head_of(model).get_input_at(-1)
        if not tap.shape[1:].is_fully_defined() and not headless:  # an encoder of sequences
            tap = model.outputs[0]
        # Keras' own names may be a loaded model's. A name longer than all others is new.
        unused = "x" * max(len(layer.name) for layer in model.layers)
        if headless and tap.shape.rank == 4:
            tap = keras.layers.GlobalAveragePooling2D(name=f"pool_{unused}")(tap)
        features = keras.layers.Flatten(name=f"flatten_{unused}")(tap)
        self.model, self._headless = model, headless
        self.input_spec = tf.TensorSpec([None, *model.inputs[0].shape[1:]], model.inputs[0].dtype)
        self.classes = int(model.outputs[0].shape[-1])
        self.task: Task = Classification(self.classes)
        self.width = int(features.shape[-1])
        self._tapped = keras.Model(model.inputs[0], [model.outputs[0], features])
        self._variables = _sort_variables(model)
        self.batch = min(max(_BATCH_VALUES // _largest_layer(model), 1), _INFERENCE_BATCH)

    @property
    def weight_spec(self) -> Weights:
        return specs_of(self._variables)

    @property
    def rows_spec(self) -> tuple[tf.TensorSpec, tf.TensorSpec]:
        """Of inputs and their labels."""
        return self.input_spec, self.task.target_spec

    def tensors_in_last(self, layers: int) -> int:
        """How many of the trainable weights belong to the last `layers` layers that have any."""
        owners = [
            layer for layer in _layers(self.model) if layer.trainable and layer._trainable_weights
        ]
        return sum(len(layer._trainable_weights) for layer in owners[-layers:])

    def split(self) -> tuple["Network", "Network"]:
        """The extractor, and a copy of the head that takes its features."""
        keras, head = library_of(self.model), head_of(self.model)
        if not isinstance(head, keras.layers.Dense) or len(head.weights) == len(self.model.weights):
            raise InputError(
                f"{self.model.name} must end in a dense layer, with other weights before it."
            )
        copy = keras.Sequential([keras.Input([self.width]), head.from_config(head.get_config())])
        copy.set_weights(head.get_weights())
        extractor = keras.Model(self.model.inputs[0], self._tapped.outputs[1])
        return Network(extractor, headless=True), Network(copy)

    def get_weights(self) -> Weights:
        return tf.nest.map_structure(lambda variable: variable.numpy(), self._variables)

    def set_weights(self, weights: Weights) -> None:
        """Writes `weights` into the wrapped Keras model."""
        for variable, value in self._paired_with(weights):
            variable.assign(value)

    def sort_weights(self, trainable: Sequence[Any], non_trainable: Sequence[Any]) -> Weights:
        """From the two lists that Keras and TFF keep."""
        variables = [*self.model.trainable_weights, *self.model.non_trainable_weights]
        given = dict(zip(map(id, variables), [*trainable, *non_trainable], strict=True))
        return tf.nest.map_structure(lambda variable: given[id(variable)], self._variables)

    def __call__(self, weights: Weights, x: tf.Tensor, seed: tf.Tensor | None = None) -> Output:
        """Runs the model on `x`. With a `seed` (int64[2]) it runs in training mode."""
        if tf.executing_eagerly():  # eager ops read variables directly, past `_Borrowed`
            return tf.function(self.__call__, autograph=False)(weights, x, seed)
        with contextlib.ExitStack() as stack:
            for variable, value in self._paired_with(weights):
                stack.enter_context(_borrowed(variable, tf.convert_to_tensor(value)))
            if seed is not None:
                stack.enter_context(_seeded(self.model, seed))
                head = None if self._headless else head_of(self.model)
                stack.enter_context(lowered(one for one in _layers(self.model) if one is not head))
            outputs, features = self._tapped(x, training=seed is not None)
            return Output(
                logits=getattr(outputs, "_keras_logits", outputs),  # a final softmax is undone
                features=features,
                statistics=tuple(variable.value() for variable in self._variables.statistics),
                penalty=tf.add_n(self._tapped.losses or [tf.zeros([])]),
            )

    def infer(self, weights: Weights, x: tf.Tensor, part: str = "logits") -> tf.Tensor:
        """The `logits` or `features` of any number of rows, a batch at a time."""
        width = self.classes if part == "logits" else self.width
        return in_batches(lambda rows: getattr(self(weights, rows), part), x, width, self.batch)

    def _paired_with(self, weights: Weights) -> Iterator[tuple[tf.Variable, Any]]:
        return zip(tf.nest.flatten(self._variables), tf.nest.flatten(weights), strict=True)


def in_batches(
    function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, width: int, size: int
) -> tf.Tensor:
    """`function(x)`, [rows, width], in bounded memory."""

    def batch(index: tf.Tensor, done: tf.TensorArray) -> Any:
        rows = x[index * size : (index + 1) * size]
        return index + 1, done.write(index, function(rows))

    count = (tf.shape(x)[0] + size - 1) // size
    done = tf.TensorArray(tf.float32, count, infer_shape=False, element_shape=[None, width])
    _, done = tf.while_loop(lambda i, _: i < count, batch, (0, done), parallel_iterations=1)
    return tf.reshape(done.concat(), [-1, width])


def require_one_input(model: Any) -> None:
    if (
        len(getattr(model, "inputs", None) or ()) != 1
        or len(model.outputs) != 1
        or not model.weights
    ):
        raise InputError(
            "The model must be a Keras Sequential or functional model with one input, one output "
            "and some weights. Start it with keras.Input(shape)."
        )


def require_alike(*networks: Network) -> None:
    shapes = [(tuple(one.input_spec.shape[1:]), one.classes) for one in networks]
    if len(set(shapes)) > 1:
        raise InputError(f"All models need the same input shape and classes, not {shapes}.")


def library_of(model: Any) -> Any:
    """`keras` or `tf_keras`."""
    legacy = any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__)
    return importlib.import_module("tf_keras" if legacy else "keras")


def head_of(model: Any) -> Any:
    return [layer for layer in model.layers if layer.weights][-1]


def _layers(model: Any) -> Sequence[Any]:
    return list(model._flatten_layers())


def _largest_layer(model: Any) -> int:
    """Its values for one row. A length that varies counts as the input's."""
    nodes = (node for layer in _layers(model) for node in layer._inbound_nodes)
    shapes = (
        getattr(one, "shape", None) for node in nodes for one in tf.nest.flatten(node.outputs)
    )
    length = model.inputs[0].shape[1] or 1
    return max(math.prod(size or length for size in shape[1:]) for shape in shapes if shape)


def _sort_variables(model: Any) -> Weights:
    frozen = {id(v) for layer in _layers(model) if not layer.trainable for v in layer.weights}
    fixed = model.non_trainable_weights
    return Weights(
        trainable=tuple(model.trainable_weights),
        statistics=tuple(v for v in fixed if id(v) not in frozen),
        frozen=tuple(v for v in fixed if id(v) in frozen),
    )


class _Borrowed(ResourceVariable):
    """A variable that stands for a tensor. Keras 2 has no stateless call of its own."""

    tensor: tf.Tensor

    @property
    def handle(self) -> tf.Tensor:  # asked for only to place other ops beside the variable
        return self.tensor

    def value(self) -> tf.Tensor:
        return self.tensor

    read_value = value

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.tensor, indices, name=name)

    def assign(self, value: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        self.tensor = tf.ensure_shape(value, self.shape)
        return self.tensor

    def assign_add(self, delta: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        return self.assign(self.tensor + delta)

    def assign_sub(self, delta: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        return self.assign(self.tensor - delta)


@contextlib.contextmanager
def _borrowed(variable: Any, tensor: tf.Tensor) -> Iterator[None]:
    own_class = variable.__class__
    variable.__class__, variable.tensor = _Borrowed, tensor
    try:
        yield
    finally:
        variable.__class__ = own_class
        del variable.tensor


@contextlib.contextmanager
def _seeded(model: Any, seed: tf.Tensor) -> Iterator[None]:
    """Derives every draw from `seed`. Keras's own stateless mode would repeat one mask."""
    draws = itertools.count()
    stateless = {
        "_rng_type": "stateless",
        "_built": True,
        "make_seed_for_stateless_op": lambda: derive_seed(seed, next(draws)),
    }
    with contextlib.ExitStack() as stack:
        for layer in _layers(model):
            if hasattr(layer, "_random_generator"):
                stack.enter_context(mock.patch.dict(vars(layer._random_generator), stateless))
        yield
