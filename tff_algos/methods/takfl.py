"""TAKFL: Morafah et al. 2024, "Towards Diverse Device Heterogeneous Federated Learning via Task
Arithmetic Knowledge Integration", arXiv:2409.18461.

Each of P device prototypes trains a model of its own size. In a round:

1. Each prototype i runs FedAvg among its clients, which gives θ̄ᵢ (`PrototypeProcess.next`).
2. The logits of prototype j's client models on the public rows make teacher j.
3. Every teacher j is distilled into every student i. The change in θ̄ᵢ is the task vector τᵢⱼ.
4. The new weights are θᵢ = θ̄ᵢ + Σⱼ λᵢⱼ τᵢⱼ, where λᵢ is given, searched for or learnt.
"""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from numpy.typing import ArrayLike

from keras_models.base.errors import InputError
from keras_models.base.options import option
from keras_models.core.network import ModelFn, Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights, size_in_bytes, unflatten
from keras_models.merging.rules import MergeRule, TaskVectors
from keras_models.tasks.base import Task
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos import runtime
from tff_algos.client.context import RoundConfig
from tff_algos.client.step import Optimizer
from tff_algos.core.tracing import reusable
from tff_algos.core.types import Metrics
from tff_algos.options.distillation import PrototypeOptions, TeacherOptions
from tff_algos.options.local import LocalOptions
from tff_algos.server import distillation
from tff_algos.templates.prototypes import Averaged, PrototypeMethod, PrototypeProcess

_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TakflOptions(TeacherOptions):
    """TAKFL's options. `fedweave train --method takfl --help` describes each field."""

    lambda_words: ClassVar[tuple[str, ...]] = ("search", "adamerging", "adamerging_layers")

    lambdas: tuple[str, ...] = option(
        ("search",),
        "λ, the weights of a student's task vectors: search, adamerging, adamerging_layers, one "
        "number per teacher, or such a row for each student.",
    )
    self_weight: float = option(
        0.1, "γ, the weight of the loss that keeps a student near its own predictions.", least=0
    )
    self_temperature: float = option(20.0, "Softmax temperature in that loss.", least=0.01)
    rule: Literal["sum", "ties", "dare"] = option("sum", "How task vectors are merged.")
    trim_rate: float | None = option(
        None, "Share of a vector's smallest entries to zero. 0.8 for ties.", least=0, below=1
    )
    drop_rate: float | None = option(
        None, "Chance that a vector's entry is dropped. 0.5 for dare.", least=0, below=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lambdas == ("adamerging_layers",) and self.rule == "ties":
            raise InputError(
                "rule=ties can't weigh layers separately. Set lambdas=adamerging, or another rule."
            )

    def resolved(self, task: Task | type[Task], has_validation: bool) -> Self:
        options = super().resolved(task, has_validation)
        if has_validation or not self.distill_epochs or self.lambdas != ("search",):
            return options
        if not task.has_classes:
            raise InputError(
                "Searching λ needs validation rows at the server, and there are none. Pass "
                "--server_data FILE (`validation` in a script), or give lambdas as numbers."
            )
        _log.warning("The server has no labelled rows to search λ on, so AdaMerging learns it.")
        return dataclasses.replace(options, lambdas=("adamerging",))


class TakflProcess(PrototypeProcess):
    def objective(self) -> distillation.Objective:
        options = self.options
        loss = distillation.distillation_loss(
            options, options.self_weight, options.self_temperature
        )
        rates = {"trim_rate": options.trim_rate, "drop_rate": options.drop_rate}
        return loss._replace(rule=MergeRule.named(options.rule, **rates))

    def transfer(
        self, averaged: list[Averaged], round_number: int
    ) -> tuple[list[Weights], Metrics]:
        count = len(averaged)
        # AdaMerging needs no labels, and learns λ on the public rows.
        rows = self.validation if self.options.lambdas == ("search",) else self.public

        def task_vector(student: int, teacher: int) -> np.ndarray:
            logits, job = averaged[teacher].teachers, (round_number, student, teacher)
            return self.distill(averaged[student], logits, np.ones(logits.shape[1]), job)

        def merge(student: int, base: Averaged) -> tuple[Weights, np.ndarray]:
            vectors = flat[student * count : (student + 1) * count]
            fixed = [] if self.lambdas is None else self.lambdas[student]
            return self.merges[student](base.weights, vectors, fixed, rows, (round_number, student))

        flat = runtime.server_map(task_vector, [*itertools.product(range(count), repeat=2)])
        weights, lambdas = zip(*runtime.server_map(merge, [*enumerate(averaged)]), strict=True)
        metrics = {
            f"lambda_{student}_{teacher}": by_layer.mean()
            for student, row in zip(self.networks, lambdas, strict=True)
            for teacher, by_layer in zip(self.networks, row, strict=True)
        }
        return [*weights], metrics

    def build_merge(self, network: Network) -> tff.Computation:
        """The computation chooses λ unless it is fixed, and returns the merged weights and λ."""
        spec, vector_spec, choice = network.weight_spec, tf.TensorSpec([None]), self.options.lambdas
        sizes = [size_in_bytes(teacher.weight_spec) for teacher in self.networks.values()]
        rows_spec = network.rows_spec if choice == ("search",) else network.input_spec
        rule, metric, is_fixed = self.objective().rule, self.metric, self.lambdas is not None
        specs = spec, [vector_spec] * len(sizes), vector_spec, rows_spec, [tf.int32] * 2

        @reusable(np.array([self.seed, 0], np.int64), *specs)
        def merge(
            seed: tf.Tensor, base: Weights, flat: Tensors, fixed: Any, rows: Any, job: Tensors
        ) -> tuple[Weights, tf.Tensor]:
            seed = derive_seed(seed, job[0], -3, job[1])
            updates = [unflatten(vector, Update(*spec[:2])) for vector in flat]
            vectors = TaskVectors(network, base, updates, rule)
            if is_fixed:
                lambdas = tf.reshape(fixed, [len(sizes), 1])
            elif choice == ("search",):
                candidates = distillation.lambda_candidates(sizes, seed)[:, :, None]
                lambdas = distillation.best_candidate(
                    network, vectors.merge, candidates, rows, metric
                )
            else:
                per_layer = choice == ("adamerging_layers",)
                lambdas = vectors.learn_lambdas(rows, seed, per_layer=per_layer)
            return network.constrained(vectors.merge(lambdas, pairwise=True)), lambdas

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
    """Builds TAKFL for a script.

    Args:
        model_fns: For each prototype's name, a function that returns its Keras model. All models
            must have the same input shape and classes.
        public_inputs: The server's unlabelled rows, [rows, ...]. None if `distill_epochs` is 0.
        validation: The server's labelled rows `(x, y)`, on which λ and the scale are searched.
            Without them AdaMerging learns λ, and each distillation is kept in full.
        options: How the server distils and merges.
        local: How the clients train.
        metric: What those searches optimise. By default the task's main metric.
        seed: The seed from which all random draws derive.
        server_optimizer: Applies each prototype's mean update, which makes its averaging FedOpt.
        strategy: Splits each batch over several devices.
        task: The name of the task. By default classification.
        loss: A loss to use in place of the task's.

    Returns:
        A process whose `next(state, cohorts)` takes a list of clients under each prototype's name.
    """
    options = options or TakflOptions()
    training = RoundConfig(local or LocalOptions(), seed, strategy)
    models = {name: for_task(model_fn, task, loss)() for name, model_fn in model_fns.items()}
    return TakflProcess(
        models, public_inputs, validation, options, training, server_optimizer, metric
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainOptions(TakflOptions, PrototypeOptions):
    pass


class Takfl(PrototypeMethod[_TrainOptions]):
    options_class, process_class = _TrainOptions, TakflProcess
    presets: ClassVar = {
        "paper": {
            "optimizer": "adam",
            "learning_rate": 0.001,
            "local_epochs": 20,
            "batch_size": 64,
            "distill_epochs": 5,
            "distill_learning_rate": 1e-5,
            "self_weight": 0.01,
            "distill_scale": "full",
        }
    }
