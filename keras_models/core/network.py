"""A Keras model as a pure function of its weights.

Graphs built on a `Network` hold no variable. So one model serves any number of experts, one
graph serves every thread at once, and gradients flow through any arithmetic on the weights.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core import checks, constraints, keras_compat, layer_patches, logits
from keras_models.core.keras_compat import all_layers, own_weights
from keras_models.core.random import derive_seed
from keras_models.core.stateless import call_keras_2, call_keras_3
from keras_models.core.structures import Tensors, Weights, specs_of
from keras_models.core.tensorflow_compat import allow_eager_constants, repair_eager_mode
from keras_models.core.topology import (
    Symbolic,
    architecture_of,
    head_of,
    is_subclassed,
    library_of,
    require_one_input,
    rewire,
    row_shape,
    with_architecture,
    without_head,
)
from keras_models.tasks.registry import task_of, with_task

repair_eager_mode()
allow_eager_constants()
_MAX_BATCH_ROWS = 1024
_MAX_BATCH_VALUES = 2**24  # in the largest layer's output, so a large model gets fewer rows
_batching = contextvars.ContextVar("batching", default=True)
ModelFn = Callable[[], keras.Model]  # returns a built `keras` or `tf_keras` model


class Output(NamedTuple):
    logits: tf.Tensor  # [rows, classes]; this and `features` may have the task's `positions` too
    features: tf.Tensor  # [rows, width]: what the extractor hands to the head
    statistics: Tensors  # after this batch
    penalty: tf.Tensor  # the sum of the model's regularisers and of what it passes to `add_loss`


class Network:
    """Wraps a Keras model, so that it can be called on any weights.

    Args:
        model: A built `keras` or `tf_keras` model with one input and one output. Its last layer
            with weights is its head, and that layer's input is its features.
        headless: Whether the model is only an extractor. Its features are then its output, pooled
            if that is an image.
    """

    def __init__(self, model: keras.Model, *, headless: bool = False) -> None:
        require_one_input(model)
        self._is_checked = not checks.is_exempt(model)
        if self._is_checked:
            checks.check_layers(model)
        checks.warn_of_own_training(model, "The model")
        self.model, self._headless = model, headless
        layers, source = library_of(model).layers, _features_of(model, headless)
        # Keras's automatic names can clash with a loaded model's. A longer name can't.
        unused = "x" * max(len(layer.name) for layer in model.layers)
        if headless and len(source.shape) == 4 and not task_of(model).positions:
            source = layers.GlobalAveragePooling2D(name=f"pool_{unused}")(source)
        is_flat = task_of(model).positions or len(source.shape) == 2
        features = source if is_flat else layers.Flatten(name=f"flatten_{unused}")(source)
        self.input_spec = tf.TensorSpec([None, *model.inputs[0].shape[1:]], model.inputs[0].dtype)
        self.width = int(features.shape[-1])
        values = _layer_outputs(model)
        self.batch = min(max(_MAX_BATCH_VALUES // max(values), 1), _MAX_BATCH_ROWS)
        self.values_per_row = sum(values)  # which training keeps for the gradient
        self._features = features
        self._head = None if headless else head_of(model)
        self._variables = _sort_variables(model)
        self._tapped = rewire(model, model.inputs[0], [model.outputs[0], features])
        self.has_constraints = any(weight.constraint for weight in self._variables.trainable)
        self.is_dense = checks.is_dense(model)
        if self._is_checked and not architecture_of(model) and checks.has_custom_code(model):
            checks.check_graph(model, partial(self._trace_example, seed=0))

        self.task, self.classes = task_of(model), int(model.outputs[0].shape[-1])
        as_they_are = headless or self.task.activation is None
        self._gives_probabilities = not as_they_are and self._probe_outputs()
        # One sigmoid unit tells two classes apart.
        has_classes = self.task.has_classes or self.task.has_masks
        self.is_binary = self._gives_probabilities and self.classes == 1 and has_classes
        if self.is_binary:
            self.task, self.classes = type(self.task)(2, self.task.settings), 2

    @property
    def weight_spec(self) -> Weights:
        return specs_of(self._variables)

    @property
    def identity(self) -> tuple[object, ...] | None:
        """A key that is equal for networks that compute the same, or None with any user's code."""
        architecture = architecture_of(self.model)
        if not architecture or self.task.settings.get("loss"):
            return None
        return architecture, self._headless, self.batch, self.task, self.weight_spec

    @property
    def rows_spec(self) -> tuple[tf.TensorSpec, tf.TensorSpec]:
        """The specs of a batch of inputs and of its targets."""
        return self.input_spec, self.task.target_spec

    def tensors_in_last(self, layers: int) -> int:
        """Counts the trainable weights of the last `layers` layers that have any."""
        unfrozen = (layer for layer in all_layers(self.model) if layer.trainable)
        counts = (sum(weight.trainable for weight in own_weights(layer)) for layer in unfrozen)
        return sum([count for count in counts if count][-layers:])

    def split(self) -> tuple["Network", "Network"]:
        """Returns the extractor, and a copy of the head that takes its features."""
        library, head = library_of(self.model), head_of(self.model)
        head = head.untied() if hasattr(head, "untied") else head
        alone = len(head.weights) == len(self.model.weights)
        if not isinstance(head, library.layers.Dense) or alone:
            raise InputError(
                f"{self.model.name} must end in a dense layer, with other weights before it. Its "
                f"last layer with weights is {head.name!r} ({type(head).__name__})."
            )
        config = head.get_config() | ({"activation": "sigmoid"} if self.is_binary else {})
        features = library.Input([*(None for _ in self.task.positions), self.width])
        copy = library.Sequential([features, head.from_config(config)])
        copy.set_weights(head.get_weights())
        extractor = without_head(self.model, self._features)
        if self.task.positions:
            with_task(extractor, self.task)
        if whole := architecture_of(self.model):
            with_architecture(extractor, f"extractor of {whole}")
            with_architecture(copy, f"head of {whole}")
        return Network(extractor, headless=True), Network(with_task(copy, self.task))

    def constrain(self, trainable: Tensors, *, start: int = 0, stacked: bool = False) -> Tensors:
        """Applies the model's constraints to its trainable weights, from number `start` on. Each
        `stacked` tensor holds several models' weights along its first axis."""

        def constrained(tensor: tf.Tensor, variable: keras.Variable) -> tf.Tensor:
            if not variable.constraint:
                return tensor
            if stacked:
                return tf.stack([*map(variable.constraint, tf.unstack(tensor))])
            return variable.constraint(tensor)

        return tuple(map(constrained, trainable, self._variables.trainable[start:]))

    def constrained(self, weights: Weights, *, start: int = 0, stacked: bool = False) -> Weights:
        """Does what `constrain` does, to whole `Weights`. The server calls it after each round: a
        mean of unit vectors is shorter, and momentum or noise can leave any constraint."""
        trainable = self.constrain(weights.trainable, start=start, stacked=stacked)
        return weights._replace(trainable=trainable)

    def get_weights(self) -> Weights:
        with keras_compat.LOCK:
            return tf.nest.map_structure(lambda variable: variable.numpy(), self._variables)

    def set_weights(self, weights: Weights) -> None:
        """Writes `weights` into the wrapped Keras model."""
        with keras_compat.LOCK:
            for variable, value in self._paired_with(weights):
                variable.assign(value)
            layer_patches.refresh_normalizations(self.model)

    def sort_weights(self, trainable: Sequence[Any], non_trainable: Sequence[Any]) -> Weights:
        """Builds `Weights` from the two lists that Keras and TFF keep."""
        variables = [*self.model.trainable_weights, *self.model.non_trainable_weights]
        by_variable = dict(zip(map(id, variables), [*trainable, *non_trainable], strict=True))
        return tf.nest.map_structure(lambda variable: by_variable[id(variable)], self._variables)

    def __call__(self, weights: Weights, x: tf.Tensor, seed: tf.Tensor | None = None) -> Output:
        """Runs the model on `x`. With a `seed` (int64[2]) it runs in training mode."""
        if tf.executing_eagerly():  # eager ops would read the variables, not `weights`
            return tf.function(self.__call__, autograph=False)(weights, x, seed)
        output = self._trace(weights, x, seed)
        if self.task.activation is None:
            return output
        if not self._gives_probabilities:
            return output._replace(logits=keras_compat.logits_of(output.logits))
        recovered = logits.from_probabilities(output.logits)
        return output._replace(
            logits=logits.for_two_classes(recovered) if self.is_binary else recovered
        )

    def infer(self, weights: Weights, x: tf.Tensor, part: str = "logits") -> tf.Tensor:
        """Computes the `logits` or `features` of any number of rows, a batch at a time."""
        if part == "logits":
            shape = (*self.task.positions, self.classes)
            return in_batches(lambda rows: self(weights, rows).logits, x, shape, self.batch)

        def features(rows: tf.Tensor) -> tf.Tensor:
            return self.task.by_row(rows, self(weights, rows).features)

        return in_batches(features, x, self.width, self.batch)

    def score(
        self, weights: Weights, x: tf.Tensor, y: tf.Tensor, offset: tf.Tensor | float = 0.0
    ) -> dict[str, tf.Tensor]:
        """Computes the task's metrics and the mean `loss`, with `offset` added to the logits."""
        task = self.task

        def measure(x: tf.Tensor, y: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
            logits = self.infer(weights, x) + offset
            return task.measure(y, task.predict(logits)), tf.reduce_sum(task.loss(y, logits))

        state, loss = sum_over_batches(measure, (x, y), task.rows_at_once)
        return {**task.scores(state), "loss": loss / tf.cast(tf.shape(y)[0], tf.float32)}

    def example_rows(self) -> tf.Tensor:
        """Returns a few made-up rows, to try the model on."""
        shape = [4, *(size or 32 for size in self.input_spec.shape[1:])]
        return tf.cast(tf.random.stateless_uniform(shape, [0, 0], 0, 2), self.input_spec.dtype)

    def _trace(self, weights: Weights, x: tf.Tensor, seed: tf.Tensor | None) -> Output:
        """Traces the model. `logits` is the model's output as it is."""
        layers, draws = all_layers(self._tapped), itertools.count()
        call = call_keras_2 if keras_compat.is_keras_2(self.model) else call_keras_3
        values = [(v, tf.convert_to_tensor(value)) for v, value in self._paired_with(weights)]

        def next_seed() -> tf.Tensor:
            return derive_seed(0 if seed is None else seed, next(draws))

        training = seed is not None
        with keras_compat.LOCK, layer_patches.applied(layers, self._head, training=training):
            outputs, after, losses = call(self._tapped, values, x, training, next_seed)
        changing = set(map(id, self._variables.statistics))
        for (variable, before), now in zip(values, after, strict=True):
            constraints.mark(before, variable)
            if self._is_checked and now is not before and id(variable) not in changing:
                checks.refuse_assignment(self.model, variable)
        statistics = tf.nest.pack_sequence_as(self._variables, after).statistics
        return Output(outputs[0], outputs[1], statistics, _total(losses))

    def _trace_example(self, seed: int | None = None, weights: Weights | None = None) -> Output:
        weights = weights or tf.nest.map_structure(
            lambda spec: tf.zeros(spec.shape, spec.dtype), self.weight_spec
        )
        return self._trace(
            weights, self.example_rows(), None if seed is None else derive_seed(seed)
        )

    def _probe_outputs(self) -> bool:
        """Says whether the model gives probabilities, by its last activation or by trying it."""
        last = keras_compat.output_layer(self.model)
        if hasattr(last, "untied") or (
            type(last) is library_of(self.model).layers.Dense
            and last.activation.__name__ == "linear"
        ):
            return False

        @tf.function(autograph=False)
        def probe(weights: Weights) -> tuple[tf.Tensor, bool]:
            outputs = self._trace_example(weights=weights).logits
            return outputs, logits.before_activation(outputs) is not None

        weights = tf.nest.map_structure(tf.constant, self.get_weights())
        outputs, activated = probe.get_concrete_function(weights)(weights)
        return bool(activated) or (self.classes > 1 and logits.are_probabilities(outputs.numpy()))

    def _paired_with(self, weights: Weights) -> Iterator[tuple[keras.Variable, Any]]:
        return zip(tf.nest.flatten(self._variables), tf.nest.flatten(weights), strict=True)


def in_batches(
    function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, width: int | Sequence[int], size: int
) -> tf.Tensor:
    """Computes `function(x)`, [rows, width], `size` rows at a time, to bound the memory used.
    `width` may also be the shape of a row."""
    shape = tf.nest.flatten(width)
    if not _batching.get():
        return function(x)

    def batch(index: tf.Tensor, done: tf.TensorArray) -> Any:
        rows = x[index * size : (index + 1) * size]
        return index + 1, done.write(index, function(rows))

    count = (tf.shape(x)[0] + size - 1) // size
    done = tf.TensorArray(tf.float32, count, infer_shape=False, element_shape=[None, *shape])
    _, done = tf.while_loop(lambda i, _: i < count, batch, (0, done), parallel_iterations=1)
    return tf.reshape(done.concat(), [-1, *shape])


def sum_over_batches(function: Callable[..., Any], rows: Tensors, size: int | None) -> Any:
    """Sums the results of `function(*rows)` over batches of `size` rows. None takes all at once."""
    if size is None:
        return function(*rows)
    specs = (tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in rows)
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)

    def add_batch(start: tf.Tensor, total: Any) -> Any:
        result = traced(*(tensor[start : start + size] for tensor in rows))
        return start + size, tf.nest.map_structure(tf.add, total, result)

    zeros = tf.nest.map_structure(lambda t: tf.zeros(t.shape, t.dtype), traced.structured_outputs)
    end = tf.shape(rows[0])[0]
    return tf.while_loop(
        lambda start, _: start < end, add_batch, (0, zeros), parallel_iterations=1
    )[1]


@contextlib.contextmanager
def without_batching() -> Iterator[None]:
    """Makes `in_batches` take all rows at once in the graphs that this thread traces."""
    token = _batching.set(False)
    try:
        yield
    finally:
        _batching.reset(token)


def require_alike(*networks: Network) -> None:
    """Raises unless all networks take the same rows and give the same number of outputs."""
    shapes = [(tuple(network.input_spec.shape[1:]), network.classes) for network in networks]
    if len(set(shapes)) > 1:
        raise InputError(f"All models need the same input shape and classes, not {shapes}.")


def _total(losses: Sequence[tf.Tensor]) -> tf.Tensor:
    cast = (tf.cast(loss, tf.float32) for loss in losses)
    scalars = [loss if loss.shape.rank == 0 else tf.reduce_sum(loss) for loss in cast]
    return tf.add_n(scalars or [tf.zeros([])])


def _layer_outputs(model: keras.Model) -> list[int]:
    """Returns how many values each layer outputs for one row. A dimension of unknown size counts
    as the input's length."""
    outputs = (keras_compat.all_outputs(layer) for layer in all_layers(model))
    shapes = (getattr(output, "shape", None) for output in itertools.chain(*outputs))
    length = model.inputs[0].shape[1] or 1
    return [math.prod(size or length for size in shape[1:]) for shape in shapes if shape]


def _features_of(model: keras.Model, headless: bool) -> Symbolic:
    """Returns the tensor that a model's features are made from."""
    if not headless:
        head = head_of(model)
        source = keras_compat.input_in(model, head)
        # A subclassed model hides its own head, and an encoder of sequences has none.
        hidden = is_subclassed(head) and len(head.weights) == len(model.weights)
        if hasattr(model, "fedweave_head") or not (hidden or tf.nest.is_nested(source)):
            usable = task_of(model).positions or None not in row_shape(source)
            return source if usable else model.outputs[0]
    return model.outputs[0]


def _sort_variables(model: keras.Model) -> Weights:
    """Groups a model's variables by what federated training does with them."""

    def is_frozen(layer: keras.layers.Layer) -> bool:
        return not layer.trainable or layer_patches.is_adapted(layer)

    frozen = {id(v) for layer in filter(is_frozen, all_layers(model)) for v in layer.weights}
    fixed = model.non_trainable_weights
    frozen |= {id(v) for v in fixed if tf.as_dtype(v.dtype) != tf.float32}  # can't be averaged
    # Keras 3 can freeze a single weight, as its LoRA does with a kernel.
    frozen |= {
        id(v) for layer in all_layers(model) for v in own_weights(layer, trainable_only=True)
    }
    return Weights(
        trainable=tuple(model.trainable_weights),
        statistics=tuple(v for v in fixed if id(v) not in frozen),
        frozen=tuple(v for v in fixed if id(v) in frozen),
    )
