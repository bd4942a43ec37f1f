"""A Keras model as a pure function of its weights.

Graphs built on a `Network` hold no variable. So one model serves any number of experts, one
graph serves every thread at once, and gradients flow through any arithmetic on the weights.
"""

import contextlib
import contextvars
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core import keras_compat
from keras_models.core.keras_compat import all_layers
from keras_models.core.precision import in_bfloat16
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Weights, specs_of
from keras_models.core.tensorflow_compat import repair_eager_mode
from keras_models.tasks.registry import task_of

repair_eager_mode()
_MAX_BATCH_ROWS = 1024
_MAX_BATCH_VALUES = 2**24  # in the largest layer's output, so a large model gets fewer rows
_batching = contextvars.ContextVar("batching", default=True)
ModelFn = Callable[[], keras.Model]  # returns a built `keras` or `tf_keras` model


class Output(NamedTuple):
    logits: tf.Tensor  # [rows, classes]
    features: tf.Tensor  # [rows, width]: what the extractor hands to the head
    statistics: Tensors  # after this batch
    penalty: tf.Tensor  # the sum of the model's regularisers


class Network:
    """Wraps a classifier with one input. Its last layer with weights is the head.

    A `headless` model is an extractor: its features are its output, pooled if it is an image.
    """

    def __init__(self, model: keras.Model, *, headless: bool = False) -> None:
        require_one_input(model)
        library = library_of(model)
        tap = model.outputs[0] if headless else head_of(model).get_input_at(-1)
        if not tap.shape[1:].is_fully_defined() and not headless:  # an encoder of sequences
            tap = model.outputs[0]
        # Keras's automatic names can clash with a loaded model's. A longer name can't.
        unused = "x" * max(len(layer.name) for layer in model.layers)
        if headless and tap.shape.rank == 4:
            tap = library.layers.GlobalAveragePooling2D(name=f"pool_{unused}")(tap)
        features = library.layers.Flatten(name=f"flatten_{unused}")(tap)
        self.model, self._headless = model, headless
        self.input_spec = tf.TensorSpec([None, *model.inputs[0].shape[1:]], model.inputs[0].dtype)
        self.classes = int(model.outputs[0].shape[-1])
        self.task = task_of(model)
        self.width = int(features.shape[-1])
        self._tapped = library.Model(model.inputs[0], [model.outputs[0], features])
        self._variables = _sort_variables(model)
        self.batch = min(max(_MAX_BATCH_VALUES // _largest_layer(model), 1), _MAX_BATCH_ROWS)

    @property
    def weight_spec(self) -> Weights:
        return specs_of(self._variables)

    @property
    def rows_spec(self) -> tuple[tf.TensorSpec, tf.TensorSpec]:
        """The specs of a batch of inputs and of its targets."""
        return self.input_spec, self.task.target_spec

    def tensors_in_last(self, layers: int) -> int:
        """Counts the trainable weights of the last `layers` layers that have any."""
        unfrozen = (layer for layer in all_layers(self.model) if layer.trainable)
        counts = (len(keras_compat.own_weights(layer, trainable_only=True)) for layer in unfrozen)
        return sum([count for count in counts if count][-layers:])

    def split(self) -> tuple["Network", "Network"]:
        """Returns the extractor, and a copy of the head that takes its features."""
        library, head = library_of(self.model), head_of(self.model)
        if not isinstance(head, library.layers.Dense) or len(head.weights) == len(
            self.model.weights
        ):
            raise InputError(
                f"{self.model.name} must end in a dense layer, with other weights before it."
            )
        copy = library.Sequential(
            [library.Input([self.width]), head.from_config(head.get_config())]
        )
        copy.set_weights(head.get_weights())
        extractor = library.Model(self.model.inputs[0], self._tapped.outputs[1])
        return Network(extractor, headless=True), Network(copy)

    def get_weights(self) -> Weights:
        with keras_compat.LOCK:
            return tf.nest.map_structure(lambda variable: variable.numpy(), self._variables)

    def set_weights(self, weights: Weights) -> None:
        """Writes `weights` into the wrapped Keras model."""
        with keras_compat.LOCK:
            for variable, value in self._paired_with(weights):
                variable.assign(value)

    def sort_weights(self, trainable: Sequence[Any], non_trainable: Sequence[Any]) -> Weights:
        """Builds `Weights` from the two lists that Keras and TFF keep."""
        variables = [*self.model.trainable_weights, *self.model.non_trainable_weights]
        given = dict(zip(map(id, variables), [*trainable, *non_trainable], strict=True))
        return tf.nest.map_structure(lambda variable: given[id(variable)], self._variables)

    def __call__(self, weights: Weights, x: tf.Tensor, seed: tf.Tensor | None = None) -> Output:
        """Runs the model on `x`. With a `seed` (int64[2]) it runs in training mode."""
        if tf.executing_eagerly():  # eager ops would read the variables, not `weights`
            return tf.function(self.__call__, autograph=False)(weights, x, seed)
        with (
            keras_compat.using_weights(self._paired_with(weights)),
            contextlib.ExitStack() as stack,
        ):
            if seed is not None:
                stack.enter_context(
                    keras_compat.using_seeds(self.model, partial(derive_seed, seed))
                )
                head = None if self._headless else head_of(self.model)
                stack.enter_context(
                    in_bfloat16(one for one in all_layers(self.model) if one is not head)
                )
            outputs, features = self._tapped(x, training=seed is not None)
            return Output(
                logits=keras_compat.logits_of(outputs),
                features=features,
                statistics=tuple(variable.value() for variable in self._variables.statistics),
                penalty=tf.add_n(self._tapped.losses or [tf.zeros([])]),
            )

    def infer(self, weights: Weights, x: tf.Tensor, part: str = "logits") -> tf.Tensor:
        """Computes the `logits` or `features` of any number of rows, a batch at a time."""
        width = self.classes if part == "logits" else self.width
        return in_batches(lambda rows: getattr(self(weights, rows), part), x, width, self.batch)

    def _paired_with(self, weights: Weights) -> Iterator[tuple[tf.Variable, Any]]:
        return zip(tf.nest.flatten(self._variables), tf.nest.flatten(weights), strict=True)


def in_batches(
    function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, width: int, size: int
) -> tf.Tensor:
    """Computes `function(x)`, [rows, width], `size` rows at a time, to bound the memory used."""
    if not _batching.get():
        return function(x)

    def batch(index: tf.Tensor, done: tf.TensorArray) -> Any:
        rows = x[index * size : (index + 1) * size]
        return index + 1, done.write(index, function(rows))

    count = (tf.shape(x)[0] + size - 1) // size
    done = tf.TensorArray(tf.float32, count, infer_shape=False, element_shape=[None, width])
    _, done = tf.while_loop(lambda i, _: i < count, batch, (0, done), parallel_iterations=1)
    return tf.reshape(done.concat(), [-1, width])


@contextlib.contextmanager
def without_batching() -> Iterator[None]:
    """Makes `in_batches` take all rows at once in the graphs that this thread traces."""
    token = _batching.set(False)
    try:
        yield
    finally:
        _batching.reset(token)


def require_one_input(model: keras.Model) -> None:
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


def library_of(model: keras.Model) -> ModuleType:
    """Returns the module that the model was built with: `keras` or `tf_keras`."""
    legacy = any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__)
    return importlib.import_module("tf_keras" if legacy else "keras")


def head_of(model: keras.Model) -> keras.layers.Layer:
    return [layer for layer in model.layers if layer.weights][-1]


def _largest_layer(model: keras.Model) -> int:
    """Returns how many values the largest layer outputs for one row. A dimension of unknown size
    counts as the input's length."""
    outputs = (one for layer in all_layers(model) for one in keras_compat.all_outputs(layer))
    shapes = (getattr(one, "shape", None) for one in outputs)
    length = model.inputs[0].shape[1] or 1
    return max(math.prod(size or length for size in shape[1:]) for shape in shapes if shape)


def _sort_variables(model: keras.Model) -> Weights:
    frozen = {id(v) for layer in all_layers(model) if not layer.trainable for v in layer.weights}
    fixed = model.non_trainable_weights
    return Weights(
        trainable=tuple(model.trainable_weights),
        statistics=tuple(v for v in fixed if id(v) not in frozen),
        frozen=tuple(v for v in fixed if id(v) in frozen),
    )
