"""The baselines that share what each class looks like in feature space: FedProto and FedGen."""

import dataclasses
from typing import Any, ClassVar

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import option
from keras_models.core.logits import for_two_classes
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights
from keras_models.merging.rules import content_id
from keras_models.personalized.baselines import NearestMean, SharedHead, generate
from keras_models.personalized.parts import Parts, project
from tff_algos.aggregators.top_k import PADDING, ExpertUpdates
from tff_algos.client import loop
from tff_algos.client.context import ClientContext
from tff_algos.client.step import Groups
from tff_algos.core.types import ClientResult
from tff_algos.rounds.uploads import Mean, MeanByKey
from tff_algos.templates.personal import ArchitectureOptions, PersonalMethod, train_parts

_SERVER_BATCH = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedProtoOptions(ArchitectureOptions):
    pull: float = option(1.0, "Weight of the mean squared distance to a class's mean.", least=0)


class FedProto(PersonalMethod[FedProtoOptions]):
    """In FedProto (Tan et al. 2022, arXiv:2105.00243) only each class's mean features travel."""

    options_class = FedProtoOptions
    needs: ClassVar = {"has_classes": "it shares the mean features of each class"}
    form = NearestMean
    features = frozenset()
    limitation = "its clients send class means, not updates"
    weighs_by_examples = False

    @staticmethod
    def train(
        options: Any, model: NearestMean, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        targets, known = parts["means"].statistics

        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            output = model.network(parts["private"], x, seed)
            gaps = (project(parts, output.features) - tf.gather(targets, y)) ** 2
            distance = tf.reduce_mean(gaps * tf.gather(known, y)[:, None])
            total = context.loss(y, output.logits) + options.pull * distance + output.penalty
            return total, {"private": output.statistics}

        done = train_parts(loss, parts, context, frozen)
        x, y, classes = context.client["x"], context.client["y"], model.network.classes
        means = tf.math.unsorted_segment_mean(model.represent(done.weights, x), y, classes)
        held = tf.sign(tf.math.unsorted_segment_sum(tf.ones_like(y, tf.float32), y, classes))
        new = {"means": Weights((), (means, held), ()), "held": Weights((), (held,), ())}
        return done._replace(weights={**done.weights, **new})

    @staticmethod
    def upload(options: Any, before: Parts, after: Parts, context: ClientContext) -> Any:
        means, held = after["means"].statistics
        classes = tf.where(held > 0, tf.range(held.shape[0]), PADDING)
        return ExpertUpdates(classes, means), 4 * means.shape[1] * tf.math.count_nonzero(held)

    @classmethod
    def declare_upload(cls, network: Network) -> Mean:
        """Each class is a key, so that real sites hide its mean among the sites that hold it."""
        count, by_examples = network.classes, cls.weighs_by_examples
        return MeanByKey(keys=count, per_client=count, by_examples=by_examples, is_statistic=True)

    @staticmethod
    def apply(options: Any, shared: Parts, mean: Any) -> Parts:
        """Averages each class over the clients that hold it, and keeps the other classes' means."""
        (old, known), (classes, new) = shared["means"].statistics, mean
        means = tf.tensor_scatter_nd_update(old, classes[:, None], new)
        known = tf.tensor_scatter_nd_update(known, classes[:, None], tf.ones(tf.shape(classes)))
        return {"means": Weights((), (means, known), ())}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedGenOptions(ArchitectureOptions):
    generated_weight: float = option(1.0, "Weight of the loss on generated features.", least=0)
    generator_steps: int = option(50, "Training steps of the generator in each round.", least=0)
    generator_learning_rate: float = option(
        0.005, "Adam's learning rate for the generator.", least=0
    )


class FedGen(PersonalMethod[FedGenOptions]):
    """FedGen (Zhu et al. 2021, arXiv:2105.10056), in the form that shares only the head.

    The server trains a generator of features that the clients' heads, on average, assign to a given
    class. A client also trains its head on those, so that it keeps the classes that it lacks.
    """

    options_class = FedGenOptions
    needs: ClassVar = {"has_classes": "it generates features for each class"}
    form = SharedHead
    features = frozenset()

    @staticmethod
    def train(
        options: Any, model: SharedHead, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        # In the first round the generator has learnt nothing.
        weight = options.generated_weight * tf.cast(context.round > 0, tf.float32)

        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Tensors:
            private = model.extractor(parts["private"], x, seed)
            real = model.shared(parts["shared"], project(parts, private.features))
            labels, features = generate(
                parts["generator"].trainable, tf.shape(x)[0], derive_seed(seed, -1)
            )
            generated = loop.cross_entropy(labels, model.shared(parts["shared"], features).logits)
            total = context.loss(y, real.logits) + weight * generated
            return total + private.penalty + real.penalty, {"private": private.statistics}

        return train_parts(loss, parts, context, {*frozen, "generator"})

    @staticmethod
    def upload(options: Any, before: Parts, after: Parts, context: ClientContext) -> Any:
        """Sends only the head, since clients don't train the generator."""
        return PersonalMethod.upload(options, {"shared": before["shared"]}, after, context)

    @staticmethod
    def apply(options: Any, shared: Parts, mean: dict[str, Update]) -> Parts:
        """Averages the heads, and trains the generator against the result. Heads are linear, so
        the mean head gives the mean of the clients' logits."""
        head = Update(*mean["shared"]).added_to(shared["shared"])
        kernel, *bias = [*head.trainable, *head.frozen]

        def loss(groups: Groups, _: Tensors, rows: tf.Tensor, seed: tf.Tensor) -> Tensors:
            labels, features = generate(groups["generator"], _SERVER_BATCH, seed)
            logits = features @ kernel + sum(bias)
            if kernel.shape[1] == 1:
                logits = for_two_classes(logits)
            return loop.cross_entropy(labels, logits), ()

        adam = tff.learning.optimizers.build_adam(options.generator_learning_rate)
        trained = loop.train(
            loss,
            {"generator": tuple(shared["generator"].trainable)},
            (),
            tf.zeros([options.generator_steps]),  # the loop takes one step for each row
            optimizers={"generator": adam},
            epochs=1,
            batch_size=1,
            seed=derive_seed(0, content_id(head.trainable)),  # the head changes in each round
        )
        return {"shared": head, "generator": Weights(trained.weights.groups["generator"], (), ())}
