"""FedDF (Lin et al. 2020, arXiv:2006.07242) and FedET (Cho et al. 2022, arXiv:2204.12703): each
prototype is distilled once, from the client models of all prototypes together."""

import dataclasses
from typing import ClassVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.base.options import option
from keras_models.core.network import Network
from keras_models.core.structures import Weights, apply_flat_update
from tff_algos import runtime
from tff_algos.core.tracing import traced
from tff_algos.core.types import Metrics
from tff_algos.options.distillation import DistillationOptions, PrototypeOptions, TeacherOptions
from tff_algos.server.distillation import Objective, consensus_loss, distillation_loss
from tff_algos.templates.prototypes import Averaged, PrototypeMethod, PrototypeProcess


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedDfOptions(TeacherOptions, PrototypeOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lambdas and self.teachers == "aekd":
            raise InputError("aekd finds the teachers' weights itself. Leave out lambdas.")


class FedDfProcess(PrototypeProcess):
    def objective(self) -> Objective:
        return distillation_loss(self.options)

    def transfer(
        self, averaged: list[Averaged], round_number: int
    ) -> tuple[list[Weights], Metrics]:
        teachers = np.concatenate([prototype.teachers for prototype in averaged], axis=1)
        counts = np.array([prototype.teachers.shape[1] for prototype in averaged])

        def train(index: int, student: Averaged) -> Weights:
            # A prototype's weight is divided among its clients.
            shares = counts if self.lambdas is None else self.lambdas[index]
            priors = np.repeat(shares / counts, counts)
            vector = self.distill(student, teachers, priors, (round_number, index, 0))
            return self.merges[index](student.weights, vector)

        return runtime.server_map(train, [*enumerate(averaged)]), {}

    def build_merge(self, network: Network) -> tff.Computation:
        specs = network.weight_spec, tf.TensorSpec([None])
        return traced(*specs)(apply_flat_update)


class FedDf(PrototypeMethod[FedDfOptions]):
    options_class, process_class = FedDfOptions, FedDfProcess


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedEtOptions(DistillationOptions, PrototypeOptions):
    distill_learning_rate: float = option(0.001, "Adam's learning rate in distillation.", least=0)
    dissent_weight: float = option(
        0.05, "Weight of the KL term towards the teachers that disagree with the vote.", least=0
    )


class FedEtProcess(FedDfProcess):
    def objective(self) -> Objective:
        return consensus_loss(self.options.dissent_weight)


class FedEt(PrototypeMethod[FedEtOptions]):
    options_class, process_class = FedEtOptions, FedEtProcess
    needs: ClassVar = {"has_classes": "its teachers vote on a class"}
