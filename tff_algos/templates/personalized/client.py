"""What a method says of a client with a personal model: how it trains, and what it sends."""

import abc
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core.structures import Update, Weights
from keras_models.personalized.parts import Parts
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Groups

# (parts, x, y, seed) -> (the batch's loss, the new statistics of the parts that have any)
PartsLoss = Callable[[Parts, tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, dict[str, Any]]]


class Outcome(NamedTuple):
    parts: Parts
    loss: tf.Tensor
    steps: tf.Tensor


class Upload(NamedTuple):
    value: Any  # averaged over clients
    weight: tf.Tensor
    bytes: Any


@dataclasses.dataclass(frozen=True)
class PersonalWork(abc.ABC):
    """By default the shared parts' updates are averaged by example count."""

    options: Any

    @abc.abstractmethod
    def train(
        self, model: Any, parts: Parts, context: ClientContext, held: Collection[str]
    ) -> Outcome:
        """The `held` parts don't learn."""

    def upload(self, before: Parts, after: Parts, context: ClientContext) -> Upload:
        """Both hold only the shared parts."""
        updates = {name: Update.between(before[name], after[name]) for name in before}
        return Upload(updates, context.examples, context.training.aggregation.upload_bytes(updates))

    def apply(self, shared: Parts, mean: Any) -> Parts:
        return {name: Update(*mean[name]).added_to(part) for name, part in shared.items()}


def train_parts(
    loss: PartsLoss, parts: Parts, context: ClientContext, held: Collection[str], **settings: Any
) -> Outcome:
    """The local loop, with each part that learns as a group."""
    learning = [name for name, part in parts.items() if name not in held and part.trainable]

    def assemble(groups: Groups, statistics: Any) -> Parts:
        own = {name: Weights(groups[name], statistics[name], parts[name].frozen) for name in groups}
        return {**parts, **own}

    def on_batch(groups: Groups, statistics: Any, batch: Any, seed: tf.Tensor) -> Any:
        value, new = loss(assemble(groups, statistics), batch[0], batch[1], seed)
        return value, {name: new.get(name, old) for name, old in statistics.items()}

    trained = context.train(
        on_batch,
        {name: parts[name].trainable for name in learning},
        {name: parts[name].statistics for name in learning},
        **settings,
    )
    return Outcome(assemble(trained.groups, trained.statistics), trained.loss, trained.steps)
