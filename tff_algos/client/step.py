"""One step of local training, which every form of the training loop takes."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core import constraints
from keras_models.core.tensorflow_compat import ops_in
from tff_algos.core.compiling import Traced, program

SEED = tf.TensorSpec([2], tf.int64)
Groups = Mapping[str, Any]  # trainable weights, in groups that each have an optimizer
Optimizer: TypeAlias = tff.learning.optimizers.Optimizer
# (groups, statistics, batch, seed) -> (the batch's mean loss, the statistics after it)
Loss = Callable[[Groups, Any, Any, tf.Tensor], tuple[tf.Tensor, Any]]


class TrainState(NamedTuple):
    """The weights at the end of the loop, and what is needed to continue it."""

    groups: Groups
    statistics: Any
    optimizer_states: Groups

    @classmethod
    def of(cls, last: "Progress") -> "TrainState":
        return cls(last.groups, last.statistics, last.optimizer_states)


class Progress(NamedTuple):
    """What the loop carries from one batch to the next."""

    groups: Groups
    optimizer_states: Groups
    statistics: Any
    loss_sum: tf.Tensor


class Step(NamedTuple):
    """What happens to one batch.

    Attributes:
        clip: If not 0, the largest global norm of the gradient.
        clipped_apart: The groups whose gradients are clipped separately from the rest.
        evaluate_at: Maps the weights and a step's seed to the point at which `loss` is taken.
        penalty: A function of the weights. It is minimised too, but not reported.
        constrain: Corrects the weights after each step. By default, a weight that `loss` passes
            to a `Network` gets its Keras constraint.
    """

    loss: Loss
    optimizers: Mapping[str, Optimizer]
    clip: float = 0
    clipped_apart: Collection[str] = ()
    evaluate_at: Callable[[Groups, tf.Tensor], Groups] = lambda groups, _: groups
    penalty: Callable[[Groups], tf.Tensor] | None = None
    constrain: Callable[[Groups], Groups] | None = None
    adjust_gradients: Callable[[Groups], Groups] = lambda gradients: gradients

    def gradients(
        self, progress: Progress, batch: Any, seed: tf.Tensor, device_seed: tf.Tensor
    ) -> Any:
        """Returns the gradients, the new statistics and the loss. Dropout uses `device_seed`."""
        with tf.GradientTape() as tape:
            tape.watch(progress.groups)
            point = self.evaluate_at(progress.groups, seed)
            value, statistics = self.loss(point, progress.statistics, batch, device_seed)
            total = value + self.penalty(progress.groups) if self.penalty else value
        gradients = tape.gradient(total, progress.groups, unconnected_gradients="zero")
        return tf.nest.map_structure(_dense_like, gradients, progress.groups), statistics, value

    def descend(self, progress: Progress, row_count: tf.Tensor, outcome: Any) -> Progress:
        """Applies the `outcome` of `gradients` on a batch of `row_count` rows."""
        gradients, statistics, value = outcome
        if self.clip:
            apart = {name: _clipped(gradients[name], self.clip) for name in self.clipped_apart}
            rest = {name: gradient for name, gradient in gradients.items() if name not in apart}
            gradients = _clipped(rest, self.clip) | apart
        gradients = self.adjust_gradients(gradients)
        states, weights = {}, {}
        for name, group in progress.groups.items():
            state = progress.optimizer_states[name]
            states[name], weights[name] = self.optimizers[name].next(state, group, gradients[name])
        constrain = self.constrain or functools.partial(constraints.apply, dict(progress.groups))
        loss_sum = progress.loss_sum + value * tf.cast(row_count, tf.float32)
        return Progress(constrain(weights), states, statistics, loss_sum)


def take_rows(data: Any, rows: tf.Tensor) -> Any:
    """Gathers a batch inside a loop. TensorFlow keeps int32 on the host, so labels and tokens are
    gathered there, or all of them would be copied to the GPU in each step."""

    def gather(tensor: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU:0") if tensor.dtype == tf.int32 else contextlib.nullcontext():
            return tf.gather(tensor, rows)

    return tf.nest.map_structure(gather, data)


def row_count(data: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(data)[0])[0]


def for_any_batch(traced: Traced, compiled: bool) -> Callable[..., Any]:
    """Returns a function of `is_full`, which says whether a batch is full, and of the arguments.

    If `compiled`, full batches run as an XLA program, and a short one runs `traced` as it is. So
    there is one program whatever the client's size, and no loss has to allow for padding.
    """
    if compiled and (fast := program(traced)) is not traced:
        return lambda is_full, *arguments: tf.cond(
            is_full, lambda: fast(*arguments), lambda: traced(*arguments)
        )
    call = traced
    if "MaxPoolGrad" in ops_in(traced.graph):
        # Inlined in a loop, this gradient often misses oneDNN's kernel, and takes half of the time.
        call = tf.function(traced, autograph=False, experimental_attributes={"_noinline": True})
    return lambda _, *arguments: call(*arguments)


def _clipped(gradients: Any, norm: float) -> Any:
    clipped, _ = tf.clip_by_global_norm(tf.nest.flatten(gradients), norm)
    return tf.nest.pack_sequence_as(gradients, clipped)


def _dense_like(gradient: tf.Tensor | tf.IndexedSlices, weight: tf.Tensor) -> tf.Tensor:
    """Some gradients, such as an einsum's, lose the static shape that the loop needs."""
    dense = tf.convert_to_tensor(gradient)
    dense.set_shape(weight.shape)
    return dense
