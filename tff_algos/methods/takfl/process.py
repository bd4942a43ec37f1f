"""TAKFL's round: average within prototypes, distil P² times, choose λ, merge."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from numpy.typing import ArrayLike

from keras_models.core.network import ModelFn
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights, size_in_bytes, unflatten
from keras_models.merging.rules import MergeRule
from keras_models.merging.task_vectors import TaskVectors
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos import runtime
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.methods.takfl.options import TakflOptions
from tff_algos.options.local import LocalOptions
from tff_algos.server import coefficients
from tff_algos.templates.distillation.process import (
    Averaged,
    Metrics,
    PrototypeConfig,
    PrototypeProcess,
)
from tff_algos.templates.distillation.teachers import distillation_loss


class TakflProcess(PrototypeProcess):
    def __init__(self, settings: PrototypeConfig, options: TakflOptions) -> None:
        self._rule = MergeRule.named(
            options.rule, trim_rate=options.trim_rate, drop_rate=options.drop_rate
        )
        loss = distillation_loss(options, options.self_weight, options.self_temperature)
        super().__init__(settings, options, loss, self._rule.sparsify)
        self._given = options.given_lambdas(len(self.networks))
        if not options.distill_epochs:
            return
        targets = self.task.target_spec
        no_labels = tf.zeros([0, *targets.shape[1:]], targets.dtype)
        self._rows = self.public, no_labels  # AdaMerging needs none
        if options.lambdas == ("search",):
            self._rows = self.validation_rows("λ", "set lambdas")
        self._merges = [*map(self._build_merge, range(len(self.networks)))]

    def transfer(
        self, averaged: list[Averaged], round_number: int
    ) -> tuple[list[Weights], Metrics]:
        count = len(averaged)
        jobs = [(i, j, averaged[j].teachers, None) for i in range(count) for j in range(count)]
        flat = self.distill(averaged, jobs, round_number)

        def merge(at: int) -> tuple[Weights, np.ndarray]:
            given = [] if self._given is None else self._given[at]
            vectors = flat[at * count : (at + 1) * count]
            return self._merges[at](averaged[at].weights, vectors, given, self._rows, round_number)

        results = runtime.server_map(merge, [(at,) for at in range(count)])
        chosen = {
            f"lambda_{student}_{teacher}": row.mean()
            for student, (_, lambdas) in zip(self.networks, results, strict=True)
            for teacher, row in zip(self.networks, lambdas, strict=True)
        }
        return [weights for weights, _ in results], chosen

    def _build_merge(self, index: int) -> tff.Computation:
        """Returns a computation that merges one student's task vectors. It returns the merged
        weights and their λ, which it chooses unless the options give it."""
        networks, method, vector = (
            list(self.networks.values()),
            self.options.lambdas,
            tf.TensorSpec([None]),
        )
        spec, sizes = networks[index].weight_spec, [size_in_bytes(n.weight_spec) for n in networks]

        @tff.tensorflow.computation(spec, [vector] * len(sizes), vector, self.rows_spec, tf.int32)
        def merge(
            base: Weights, flat: Tensors, given: tf.Tensor, rows: Tensors, round_number: tf.Tensor
        ) -> tuple[Weights, tf.Tensor]:
            (x, y), seed = rows, derive_seed(self.seed, round_number, -3, index)
            updates = [unflatten(one, Update(*spec[:2])) for one in flat]
            vectors = TaskVectors(networks[index], base, updates, self._rule)
            if self._given is not None:
                lambdas = tf.reshape(given, [len(sizes), 1])
            elif method == ("search",):
                candidates = coefficients.candidates(sizes, seed)
                lambdas = coefficients.search(vectors, x, y, candidates, self.metric)
            else:
                lambdas = vectors.learn_lambdas(x, seed, per_layer=method == ("adamerging_layers",))
            return networks[index].constrained(vectors.merge(lambdas, pairwise=True)), lambdas

        return merge


def build_takfl(
    model_fns: Mapping[str, ModelFn],
    public_inputs: ArrayLike | None,
    validation: Any = None,
    *,
    options: TakflOptions | None = None,
    local: LocalOptions | None = None,
    metric: str | None = None,
    seed: int = 0,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> TakflProcess:
    """Builds TAKFL. `next(state, cohorts)` takes a list of clients for each prototype's name.

    Args:
        model_fns: Each prototype's model, by name. All take one input and give the same classes.
        public_inputs: Unlabelled rows at the server, [n, ...].
        validation: Labelled rows `(x, y)` at the server, on which `metric` chooses λ.
        server_optimizer: Makes the averaging within each prototype FedOpt.
    """
    training = RoundConfig(local or LocalOptions(), seed, strategy)
    model_fns = {name: for_task(own, task, loss) for name, own in model_fns.items()}
    settings = PrototypeConfig(
        model_fns, public_inputs, training, server_optimizer, validation, metric
    )
    return TakflProcess(settings, options or TakflOptions())
