"""FedDF (Lin et al. 2020, arXiv:2006.07242) and FedET (Cho et al. 2022, arXiv:2204.12703): each
prototype is distilled once, from the client models of all prototypes together."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.base.options import option
from keras_models.core.network import Network
from keras_models.core.structures import Weights, apply_flat_update
from tff_algos.templates.distillation import teachers
from tff_algos.templates.distillation.method import PrototypeMethod, RosterOptions
from tff_algos.templates.distillation.options import DistillationOptions, TeacherOptions
from tff_algos.templates.distillation.process import Averaged, PrototypeConfig, PrototypeProcess


class EnsembleDistillation(PrototypeProcess):
    def __init__(
        self, settings: PrototypeConfig, options: DistillationOptions, objective: teachers.Objective
    ) -> None:
        super().__init__(settings, options, objective)
        self._lambdas = options.given_lambdas(len(self.networks))
        self._steps = [_build_step(network) for network in self.networks.values()]

    def transfer(self, averaged: list[Averaged], round_number: Any) -> tuple[list[Weights], Any]:
        everyone = np.concatenate([own.teachers for own in averaged], axis=1)
        counts = np.array([own.teachers.shape[1] for own in averaged])

        def priors(student: int) -> np.ndarray | None:
            return (
                None
                if self._lambdas is None
                else np.repeat(self._lambdas[student] / counts, counts)
            )

        jobs = [(student, 0, everyone, priors(student)) for student in range(len(averaged))]
        results = zip(
            self._steps, averaged, self.distill(averaged, jobs, round_number), strict=True
        )
        return [step(own.weights, vector) for step, own, vector in results], {}


def _build_step(network: Network) -> tff.Computation:
    return tff.tensorflow.computation(apply_flat_update, network.weight_spec, tf.TensorSpec([None]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedDfOptions(TeacherOptions, RosterOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lambdas and self.teachers == "aekd":
            raise InputError("aekd finds the teachers' weights itself. Leave out lambdas.")


class FedDf(PrototypeMethod):
    options_class = FedDfOptions

    def build_from(self, settings: PrototypeConfig) -> PrototypeProcess:
        return EnsembleDistillation(
            settings, self.options, teachers.distillation_loss(self.options)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedEtOptions(DistillationOptions, RosterOptions):
    distill_learning_rate: float = option(0.001, "Rate of distillation's Adam.", least=0)
    dissent_weight: float = option(0.05, "Of the KL towards the teachers that disagree.", least=0)


class FedEt(PrototypeMethod):
    options_class = FedEtOptions
    tasks, task_limitation = ("classification",), "its teachers vote on a class"

    def build_from(self, settings: PrototypeConfig) -> PrototypeProcess:
        return EnsembleDistillation(
            settings, self.options, teachers.consensus_loss(self.options.dissent_weight)
        )
