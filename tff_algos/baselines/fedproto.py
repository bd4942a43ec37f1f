"""FedProto (Tan et al. 2022, arXiv:2105.00243): only each class's mean representation travels."""

import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar

import tensorflow as tf

from keras_models.base.options import option
from keras_models.core.structures import Weights
from keras_models.personalized.baselines import NearestMean
from keras_models.personalized.parts import Parts, project
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.templates.personal import (
    ArchitectureOptions,
    PersonalMethod,
    PersonalWork,
    train_parts,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedProtoOptions(ArchitectureOptions):
    pull: float = option(1.0, "Weight of the mean squared distance to a class's mean.", least=0)


class MeansWork(PersonalWork):
    weighs_by_examples = False

    def train(
        self, model: NearestMean, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        targets, known = parts["means"].statistics

        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            output = model.network(parts["private"], x, seed)
            gaps = (project(parts, output.features) - tf.gather(targets, y)) ** 2
            distance = tf.reduce_mean(gaps * tf.gather(known, y)[:, None])
            total = context.loss(y, output.logits) + self.options.pull * distance + output.penalty
            return total, {"private": output.statistics}

        done = train_parts(loss, parts, context, frozen)
        x, y, classes = context.client["x"], context.client["y"], model.network.classes
        means = tf.math.unsorted_segment_mean(model.represent(done.weights, x), y, classes)
        held = tf.sign(tf.math.unsorted_segment_sum(tf.ones_like(y, tf.float32), y, classes))
        new = {"means": Weights((), (means, held), ()), "held": Weights((), (held,), ())}
        return done._replace(weights={**done.weights, **new})

    def upload(self, before: Parts, after: Parts, context: ClientContext) -> tuple[Any, Any]:
        means, held = after["means"].statistics
        return (means, held), 4 * means.shape[1] * tf.math.count_nonzero(held)

    def apply(self, shared: Parts, mean: Any) -> Parts:
        """Averages each class over the clients that hold it, and keeps the other classes' means."""
        (old, known), (sums, shares) = shared["means"].statistics, mean
        means = tf.where(shares[:, None] > 0, tf.math.divide_no_nan(sums, shares[:, None]), old)
        return {"means": Weights((), (means, tf.maximum(known, tf.sign(shares))), ())}


class FedProto(PersonalMethod[FedProtoOptions]):
    options_class = FedProtoOptions
    needs: ClassVar = {"has_classes": "it shares the mean features of each class"}
    form, work_class = NearestMean, MeansWork
    features = frozenset()
    limitation = "its clients send class means, not updates"
