"""Splits each batch over several devices, each of which keeps its own weights and optimizer state.

In a step, only a device's part of the batch and the gradients travel. That rests on how TensorFlow
places a loop: whatever enters it stays on the device that it came from.
"""

import itertools
from typing import Any

import tensorflow as tf

from keras_models.core import constraints
from keras_models.core.random import derive_seed
from keras_models.core.structures import batch_specs, specs_of
from keras_models.core.tensorflow_compat import with_captures
from tff_algos.client.step import SEED, Progress, Step, for_any_batch, take_rows
from tff_algos.core.compiling import Traced, trace


class Replicas:
    """The copies of one training loop's step on the devices of a strategy. Make it before the loop.

    Args:
        strategy: Names the devices, and sums their gradients.
        rule: What happens to one batch.
        first: Where training starts.
        data: The rows.
        compiled: Whether full batches run as XLA programs.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        rule: Step,
        first: Progress,
        data: Any,
        compiled: bool,
    ) -> None:
        self._strategy, self._data = strategy, data
        devices, spec = strategy.extended.worker_devices, specs_of(first)
        marked = []

        def gradients(progress: Progress, batch: Any, *seeds: tf.Tensor) -> Any:
            marked.append(progress.groups)
            return rule.gradients(progress, batch, *seeds)

        def descend(progress: Progress, rows: tf.Tensor, outcome: Any) -> Progress:
            constraints.copy_marks(marked[0], progress.groups)
            return rule.descend(progress, rows, outcome)

        slope = trace(gradients, spec, batch_specs(data), SEED, SEED)
        rows, outcome = tf.TensorSpec([], tf.int32), specs_of(slope.structured_outputs)
        descent = trace(descend, spec, rows, outcome)
        self.first, self._gradients, self._descents = [], [], []
        for device in devices:
            with tf.device(device):
                self.first.append(tf.nest.map_structure(tf.identity, first))
                self._gradients.append(for_any_batch(_resident(slope), compiled))
                self._descents.append(for_any_batch(_resident(descent), compiled))

    def step(
        self, copies: list[Progress], rows: tf.Tensor, is_full: tf.Tensor, seed: tf.Tensor
    ) -> list[Progress]:
        """Takes one step on these rows, and returns each device's new progress."""
        devices, count = len(copies), tf.size(rows)
        ends = [count * number // devices for number in range(devices + 1)]
        parts = [*itertools.pairwise(ends)]
        # A device left without a row gets one at weight 0: the mean over no rows would be NaN.
        batches = [take_rows(self._data, rows[at : tf.maximum(end, at + 1)]) for at, end in parts]

        def on_device() -> Progress:
            context = tf.distribute.get_replica_context()
            number = int(tf.get_static_value(context.replica_id_in_sync_group))
            progress, (start, end) = copies[number], parts[number]
            seeds = seed, derive_seed(seed, number)
            outcome = self._gradients[number](is_full, progress, batches[number], *seeds)
            share = tf.cast((end - start) / count, tf.float32)
            total = context.all_reduce("SUM", tf.nest.map_structure(lambda t: t * share, outcome))
            return self._descents[number](is_full, progress, count, total)

        return list(self._strategy.experimental_local_results(self._strategy.run(on_device)))


def _resident(traced: Traced) -> Traced:
    """Copies what `traced` refers to, such as frozen weights, to the current device."""
    copies = [*map(tf.identity, traced.captured_inputs)]
    specs, _ = traced.structured_input_signature
    return trace(lambda *arguments: with_captures(traced, copies, *arguments), *specs)
