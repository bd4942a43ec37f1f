"""The baselines in which each client trains a whole model on its own rows.

In Standalone it does only that, and nothing travels. In Finetune it starts from FedAvg's model.
PFL-MoE (Guo et al. 2021, arXiv:2012.15589, in its form PFL-MFE) fine-tunes only the last dense
layers. On held-out rows it then trains a gate on the features, which mixes both models' logits.
In FedBN some layers of the shared model stay at the client.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Weights
from keras_models.personalized.baselines import (
    Alone,
    BesideShared,
    GatedLogits,
    LocalLayers,
    find_layers,
)
from keras_models.personalized.parts import Parts
from tff_algos import runtime
from tff_algos.client import loop
from tff_algos.client.context import ClientContext
from tff_algos.client.step import Groups
from tff_algos.core.types import ClientResult, Metrics, ServerState
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.method import Cohort
from tff_algos.templates.personal import ArchitectureOptions, PersonalMethod


class Standalone(PersonalMethod[ArchitectureOptions]):
    form = Alone
    features = frozenset()
    limitation = "its clients send nothing"
    trains_in_blocks = True

    @staticmethod
    def train(
        options: Any, model: Alone, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        done = supervised_update(model.network, parts["private"], context)
        return ClientResult({"private": done.weights}, done.loss, done.steps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuneOptions(Options):
    finetune_epochs: int = option(5, "Passes over a client's rows when it fine-tunes.", least=1)


class Finetune(PersonalMethod[FinetuneOptions]):
    options_class = FinetuneOptions
    defaults: ClassVar = {**PersonalMethod.defaults, "validate_every": 50}
    form: ClassVar[type[Alone]] = BesideShared

    @staticmethod
    def train(
        options: Any, model: Any, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        done = supervised_update(model.shared, parts["shared"], context)
        trained = "private" if "shared" in frozen else "shared"
        return ClientResult({**parts, trained: done.weights}, done.loss, done.steps)

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        """Saves no client's state, since a round changes only the shared model."""
        return super().run_round(state, cohort._replace(save_state=lambda *_: None))

    def before_evaluation(self, state: Any, everyone: Any) -> None:
        cohort = everyone()
        runtime.stream(
            cohort.save_state, self._fine_tune, state.model, cohort.clients, cohort.states
        )

    def computations(self) -> dict[str, tff.Computation]:
        return {**super().computations(), "fine-tuning": self._fine_tune}

    @functools.cached_property
    def _fine_tune(self) -> tff.Computation:
        training = self.setting.training
        local = dataclasses.replace(training.local, local_epochs=self.options.finetune_epochs)
        models = self.process.models
        return self.build_personalization(self.options, models, training._replace(local=local))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PflMoeOptions(FinetuneOptions):
    holdout_share: float = option(
        0.25, "Share of a client's rows that train the gate.", least=0, below=1
    )
    gate_epochs: int = option(200, "The gate's passes over those rows.", least=0)
    gate_learning_rate: float = option(0.001, "Adam's learning rate for the gate.", least=0)


class PflMoe(Finetune):
    options_class = PflMoeOptions
    needs: ClassVar = {"predicts_whole_rows": "its gate weighs whole rows"}
    form = GatedLogits

    @staticmethod
    def train(
        options: Any, model: GatedLogits, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        if "shared" not in frozen:
            return Finetune.train(options, model, parts, context, frozen)

        def mask(gradients: Groups) -> Groups:
            base, top = gradients["model"][: model.base], gradients["model"][model.base :]
            return {"model": (*map(tf.zeros_like, base), *top)}

        context, (x, y) = context.hold_out(options.holdout_share)
        done = supervised_update(model.shared, parts["shared"], context, adjust_gradients=mask)
        parts = {**parts, "private": done.weights}
        gate = _train_gate(options, model, (y, *model.gate_inputs(parts, x)), context)
        return done._replace(weights={**parts, "gate": gate})


def _train_gate(options: Any, model: GatedLogits, rows: Tensors, context: ClientContext) -> Weights:
    def loss(groups: Groups, _: Tensors, batch: Tensors, seed: tf.Tensor) -> Tensors:
        y, *inputs = batch
        return context.loss(y, model.mix(groups["gate"], *inputs)[0]), ()

    adam = tff.learning.optimizers.build_adam(options.gate_learning_rate)
    trained = loop.train(
        loss,
        {"gate": tuple(map(tf.zeros_like, model.start["gate"].trainable))},
        (),
        rows,
        optimizers={"gate": adam},
        epochs=options.gate_epochs,
        batch_size=context.training.local.batch_size,
        seed=derive_seed(context.seed, -1),
    )
    return Weights(trained.weights.groups["gate"], (), ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedBnOptions(Options):
    local_layers: tuple[str, ...] = option(
        ("BatchNormalization",),
        "Layers that stay at each client. Give a layer's name, its class, its position among the "
        "layers with weights (from 1), or the word head.",
    )


class FedBn(PersonalMethod[FedBnOptions]):
    """FedBN (Li et al. 2021, arXiv:2102.07623) is FedAvg, but batch norm stays at the client."""

    options_class = FedBnOptions
    defaults: ClassVar = {"rounds": 100}
    default_models = ("resnet8-16", "mlp")
    form = LocalLayers

    @staticmethod
    def train(
        options: Any, model: LocalLayers, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        def mask(gradients: Groups) -> Groups:
            pairs = zip(gradients["model"], model.is_kept.trainable, strict=True)
            return {"model": tuple(g if kept else tf.zeros_like(g) for g, kept in pairs)}

        hooks = {"adjust_gradients": mask} if frozen else {}
        done = supervised_update(model.network, model.join(parts), context, **hooks)
        return done._replace(weights=model.split(done.weights))

    def form_settings(self) -> dict[str, Any]:
        return {"layers": self._layers}

    def warnings(self, history: Sequence[Metrics]) -> list[str]:
        advice = "No layer stays at the clients, so this is FedAvg. Name some with --local_layers."
        return [] if self._layers else [advice]

    @functools.cached_property
    def _layers(self) -> list[int]:
        return find_layers(Network(self.setting.start_model()), self.options.local_layers)
