"""One distillation job: a student learns from teachers' logits on the public data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights, flatten
from tff_algos.client import loop
from tff_algos.templates.distillation import teachers
from tff_algos.templates.distillation.options import DistillationOptions


def task_spec(classes: int) -> tuple[tf.TensorSpec, ...]:
    """The job's number, the teachers' logits, their weights, and the student's own logits."""
    shapes = ([None, None, classes], [None], [None, classes])
    return (tf.TensorSpec([], tf.int32), *map(tf.TensorSpec, shapes))


@dataclasses.dataclass(frozen=True)
class Distillation:
    options: DistillationOptions
    objective: teachers.Objective
    sparsify: Callable[[Any, tf.Tensor], Any]
    seed: int
    strategy: tf.distribute.Strategy | None

    def run(
        self, index: int, network: Network, start: Weights, shared: Any, task: Any
    ) -> tf.Tensor:
        """The sparsified task vector, flat."""
        (public, round_number), (number, logits, weights, own) = shared, task
        seed = derive_seed(self.seed, round_number, -2, index, number)
        priors = weights / tf.reduce_sum(weights)

        def loss(groups: Any, statistics: Any, batch: Any, step_seed: tf.Tensor) -> Any:
            x, taught, before = batch
            output = network(Weights(groups["model"], statistics, start.frozen), x, step_seed)
            lesson = teachers.DistillationBatch(taught, priors, before, groups.get("adapter"))
            return self.objective.loss(output, lesson) + output.penalty, output.statistics

        groups: dict[str, Any] = {"model": start.trainable}
        if self.objective.has_adapter:
            groups["adapter"] = teachers.new_adapter(tf.size(priors), network.width)
        adam = tff.learning.optimizers.build_adam(self.options.distill_learning_rate)
        trained = loop.train(
            loss,
            groups,
            start.statistics,
            (public, logits, own),
            optimizers=dict.fromkeys(groups, adam),
            epochs=self.options.distill_epochs,
            batch_size=self.options.distill_batch_size,
            seed=seed,
            strategy=self.strategy,
        )
        vector = Update.between(start, (trained.groups["model"], trained.statistics))
        sparse = self.sparsify(vector.trainable, derive_seed(seed, -1))
        return flatten(vector._replace(trainable=sparse))
