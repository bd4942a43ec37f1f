"""A pFedMoE client trains both extractors, the gate and the head on one loss."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from keras_models.personalized.mixture import PersonalMixture
from keras_models.personalized.parts import Parts
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.templates.personalized.client import PersonalWork, train_parts


class MixtureWork(PersonalWork):
    trains_in_blocks = True

    def train(
        self, model: PersonalMixture, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            mixed = model(parts, x, seed, context.row_weights)
            return context.loss(y, mixed.logits) + mixed.penalty, mixed.statistics

        # At the others' rate the gate collapses onto the private expert, which fits sooner.
        slow = context.optimizer(self.options.gate_rate_share)
        return train_parts(loss, parts, context, frozen, optimizers={"gate": slow})
