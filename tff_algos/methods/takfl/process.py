"""TAKFL's round: average within prototypes, distil P² times, choose λ, merge."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import ModelFn, Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights, size_in_bytes, unflatten
from keras_models.merging import rules
from tff_algos.aggregators.task_vector import TaskVectorFactory
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core.types import as_tensors, at_clients, at_server
from tff_algos.methods.takfl.options import TakflOptions
from tff_algos.options.local import LocalOptions
from tff_algos.server import coefficients
from tff_algos.templates.distillation.process import Averaged, PrototypeConfig, PrototypeProcess
from tff_algos.templates.distillation.teachers import distillation_loss


class TakflProcess(PrototypeProcess):
    def __init__(
        self, settings: PrototypeConfig, options: TakflOptions, validation: Any, metric: str
    ) -> None:
        self._rule = rules.MergeRule.named(
            options.rule, trim_rate=options.trim_rate, drop_rate=options.drop_rate
        )
        loss = distillation_loss(options, options.self_weight, options.self_temperature)
        super().__init__(settings, options, loss, self._rule.sparsify)
        self._given = options.given_lambdas(len(self.networks))
        if not options.distill_epochs:
            return
        per_layer = options.lambdas == ("adamerging_layers",)
        self._merges = [self._build_merge(network, per_layer) for network in self.networks.values()]
        if options.lambdas == ("search",):
            if validation is None or not len(validation[1]):
                raise InputError("Searching λ needs `validation` rows. Pass some, or set lambdas.")
            self._evidence = as_tensors(validation, self.input_spec)
            self._choose = self._build_choice(metric, per_layer)
        elif self._given is None:
            self._evidence = (self.public, tf.zeros([0], tf.int32))
            self._choose = self._build_choice(None, per_layer)

    def transfer(self, averaged: list[Averaged], round_number: Any) -> tuple[list[Weights], Any]:
        count, students = len(averaged), [own.weights for own in averaged]
        jobs = [(i, j, averaged[j].teachers, None) for i in range(count) for j in range(count)]
        flat = self.distill(averaged, jobs, round_number)
        vectors = [flat[i * count : (i + 1) * count] for i in range(count)]
        if self._given is None:
            tasks = [(np.int32(i), np.stack(own)) for i, own in enumerate(vectors)]
            lambdas = self._choose((students, self._evidence, round_number), tasks)
        else:
            lambdas = self._given[..., None]
        merged = [
            merge(student, own, list(weights))
            for merge, student, own, weights in zip(
                self._merges, students, vectors, lambdas, strict=True
            )
        ]
        chosen = {
            f"lambda_{student}_{teacher}": lambdas[i][j].mean()
            for i, student in enumerate(self.networks)
            for j, teacher in enumerate(self.networks)
        }
        return merged, chosen

    def _build_choice(self, metric: str | None, per_layer: bool) -> tff.Computation:
        """Maps each student and its task vectors, [P, ?], to its λ."""
        sizes = [size_in_bytes(network.weight_spec) for network in self.networks.values()]

        def choose(
            index: int, network: Network, base: Weights, shared: Any, flat: tf.Tensor
        ) -> tf.Tensor:
            (x, y), round_number = shared
            seed = derive_seed(self.seed, round_number, -3, index)
            like = Update(*network.weight_spec[:2])
            vectors = [unflatten(flat[teacher], like) for teacher in range(len(sizes))]
            merge = coefficients.Merge(network, base, vectors, self._rule)
            if metric:
                return merge.search(x, y, coefficients.candidates(sizes, seed), metric)
            return merge.learn(x, seed, per_layer=per_layer)

        return self.map_students(choose, self.rows_spec, tf.TensorSpec([len(sizes), None]))

    def _build_merge(self, network: Network, per_layer: bool) -> tff.Computation:
        """`(student@SERVER, {flat task vector}@CLIENTS, {its λ}@CLIENTS -> student@SERVER)`"""
        spec = network.weight_spec
        inputs = (tf.TensorSpec([None]), tf.TensorSpec([len(spec.trainable) if per_layer else 1]))

        @tff.tensorflow.computation(*inputs)
        def unpack(flat: tf.Tensor, lambdas: tf.Tensor) -> Any:
            vector = unflatten(flat, Update(*spec[:2]))
            return (
                coefficients.by_layer(vector.trainable, lambdas),
                vector.statistics,
                tf.reduce_mean(lambdas),
            )

        trainable_type, statistics_type, weight_type = unpack.type_signature.result
        signs_only = dataclasses.replace(self._rule, trim_rate=0, drop_rate=0)  # sparsified already
        merge = TaskVectorFactory(signs_only).create(trainable_type, weight_type)
        mean = TaskVectorFactory().create(statistics_type, weight_type)  # so no variance is below 0
        add = tff.tensorflow.computation(lambda base, update: Update(*update).added_to(base))

        @tff.federated_computation(at_server(spec), *map(at_clients, inputs))
        def merge_student(student: Any, vectors: Any, lambdas: Any) -> Any:
            trainable, statistics, weight = tff.federated_map(unpack, (vectors, lambdas))
            trainable = merge.next(merge.initialize(), trainable, weight).result
            statistics = mean.next(mean.initialize(), statistics, weight).result
            return tff.federated_map(add, (student, (trainable, statistics)))

        return merge_student


def build_takfl(
    model_fns: Mapping[str, ModelFn],
    public_inputs: Any,
    validation: Any = None,
    *,
    options: TakflOptions | None = None,
    local: LocalOptions | None = None,
    metric: str = "accuracy",
    seed: int = 0,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
) -> TakflProcess:
    """TAKFL. `next(state, cohorts)` takes a list of clients for each prototype's name.

    Args:
        model_fns: Each prototype's model, by name. All take one input and give the same classes.
        public_inputs: Unlabelled rows at the server, [n, ...].
        validation: Labelled rows `(x, y)` at the server, on which `metric` chooses λ.
        server_optimizer: Makes the averaging within each prototype FedOpt.
    """
    training = RoundConfig(local or LocalOptions(), seed, strategy)
    settings = PrototypeConfig(model_fns, public_inputs, training, server_optimizer)
    return TakflProcess(settings, options or TakflOptions(), validation, metric)
