"""One distillation job: a student learns from teachers' logits on the public data."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights, flatten
from tff_algos.client import loop
from tff_algos.core.types import ClientResult
from tff_algos.templates.distillation import teachers
from tff_algos.templates.distillation.options import DistillationOptions


@dataclasses.dataclass(frozen=True)
class Distillation:
    options: DistillationOptions
    objective: teachers.Objective
    sparsify: Callable[[Tensors, tf.Tensor], Tensors]
    seed: int
    strategy: tf.distribute.Strategy | None

    def build(self, index: int, network: Network) -> tff.Computation:
        """Returns `run` for the prototype at `index`, as a computation of its other arguments."""
        number = tf.TensorSpec([], tf.int32)
        logits = tf.TensorSpec([None, *network.task.positions, network.classes])
        rows = network.input_spec, tf.TensorSpec([None, *logits.shape]), logits
        specs = network.weight_spec, rows, tf.TensorSpec([None]), number, number
        return tff.tensorflow.computation(lambda given: self.run(index, network, *given), specs)

    def run(
        self,
        index: int,
        network: Network,
        start: Weights,
        rows: Tensors,
        weights: tf.Tensor,
        round_number: tf.Tensor,
        job_number: tf.Tensor,
    ) -> tf.Tensor:
        """Distils from `start`, and returns the sparsified task vector, flattened.

        `rows` holds the public inputs, the teachers' logits and the student's logits on them.
        `weights` has one entry for each teacher.
        """
        seed = derive_seed(self.seed, round_number, -2, index, job_number)
        priors = weights / tf.reduce_sum(weights)

        def loss(
            groups: loop.Groups, statistics: Tensors, batch: Tensors, step_seed: tf.Tensor
        ) -> tuple[tf.Tensor, Tensors]:
            x, teacher_logits, before = batch
            output = network(Weights(groups["model"], statistics, start.frozen), x, step_seed)
            if network.task.positions:  # each token is distilled as a row of its own
                each = output.logits, output.features, tf.transpose(teacher_logits, [0, 2, 1, 3])
                logits, features, teacher_logits, before = (
                    network.task.by_prediction(x, one) for one in (*each, before)
                )
                output = output._replace(logits=logits, features=features)
            seen = teachers.DistillationBatch(
                teacher_logits, priors, before, groups.get("adapter", {})
            )
            return self.objective.loss(
                network.task, output, seen
            ) + output.penalty, output.statistics

        groups: dict[str, object] = {"model": start.trainable}
        if self.objective.has_adapter:
            groups["adapter"] = teachers.new_adapter(tf.size(priors), network.width)
        adam = tff.learning.optimizers.build_adam(self.options.distill_learning_rate)
        trained = loop.train(
            loss,
            groups,
            start.statistics,
            rows,
            optimizers=dict.fromkeys(groups, adam),
            epochs=self.options.distill_epochs,
            batch_size=self.options.distill_batch_size,
            seed=seed,
            strategy=self.strategy,
        )
        vector = Update.between(start, ClientResult.of(trained, start).weights)
        sparse = self.sparsify(vector.trainable, derive_seed(seed, -1))
        return flatten(vector._replace(trainable=sparse))
