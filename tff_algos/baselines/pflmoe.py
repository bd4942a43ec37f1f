"""PFL-MoE (Guo et al. 2021, arXiv:2012.15589), with its gate on features (PFL-MFE).

After FedAvg, a client fine-tunes the last dense layers of a copy of the shared model. On rows that
it held out, it then trains a gate that mixes the logits of both models.
"""

import dataclasses
from collections.abc import Collection
from typing import ClassVar

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import option
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Weights
from keras_models.personalized.baselines import GatedLogits
from keras_models.personalized.parts import Parts
from tff_algos.baselines.finetune import Finetune, FinetuneOptions, FinetuneWork
from tff_algos.client import loop
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Groups
from tff_algos.core.types import ClientResult
from tff_algos.templates.averaging import supervised_update


@dataclasses.dataclass(frozen=True, kw_only=True)
class PflMoeOptions(FinetuneOptions):
    holdout_share: float = option(
        0.25, "Share of a client's rows that train the gate.", least=0, below=1
    )
    gate_epochs: int = option(200, "The gate's passes over those rows.", least=0)
    gate_learning_rate: float = option(0.001, "Adam's learning rate for the gate.", least=0)


class GateWork(FinetuneWork):
    def train(
        self, model: GatedLogits, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        if "shared" not in frozen:
            return super().train(model, parts, context, frozen)

        def mask(gradients: Groups) -> Groups:
            base, top = gradients["model"][: model.base], gradients["model"][model.base :]
            return {"model": (*map(tf.zeros_like, base), *top)}

        context, (x, y) = context.hold_out(self.options.holdout_share)
        done = supervised_update(model.shared, parts["shared"], context, adjust_gradients=mask)
        parts = {**parts, "private": done.weights}
        gate = self._train_gate(model, (y, *model.gate_inputs(parts, x)), context)
        return done._replace(weights={**parts, "gate": gate})

    def _train_gate(self, model: GatedLogits, rows: Tensors, context: ClientContext) -> Weights:
        def loss(groups: Groups, _: Tensors, batch: Tensors, seed: tf.Tensor) -> Tensors:
            y, *inputs = batch
            return context.loss(y, model.mix(groups["gate"], *inputs)[0]), ()

        adam = tff.learning.optimizers.build_adam(self.options.gate_learning_rate)
        trained = loop.train(
            loss,
            {"gate": tuple(map(tf.zeros_like, model.start["gate"].trainable))},
            (),
            rows,
            optimizers={"gate": adam},
            epochs=self.options.gate_epochs,
            batch_size=context.training.local.batch_size,
            seed=derive_seed(context.seed, -1),
        )
        return Weights(trained.weights.groups["gate"], (), ())


class PflMoe(Finetune):
    options_class = PflMoeOptions
    needs: ClassVar = {"predicts_whole_rows": "its gate weighs whole rows"}
    form, work_class = GatedLogits, GateWork
