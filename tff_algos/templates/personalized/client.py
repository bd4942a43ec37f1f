"""How a client with a personal model trains, and what it sends."""

import abc
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from keras_models.core.structures import Update, Weights
from keras_models.personalized.parts import Parts
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Groups
from tff_algos.core.types import ClientResult

# (parts, x, y, seed) -> (the batch's loss, the new statistics of the parts that have any)
PartsLoss = Callable[[Parts, tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, dict[str, Any]]]


class Upload(NamedTuple):
    value: Any  # averaged over clients
    weight: tf.Tensor
    bytes: Any


@dataclasses.dataclass(frozen=True)
class PersonalWork(abc.ABC):
    """A method's client update. By default the shared parts' updates are averaged by example
    count.

    Attributes:
        trains_in_blocks: Whether `train` is a `ClientFunction`, and the upload is the default.
    """

    options: Any
    trains_in_blocks: ClassVar = False

    @abc.abstractmethod
    def train(
        self, model: Any, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        """Trains all parts but the `frozen` ones, and returns all parts as the result's
        `weights`. A round freezes none. A client that joins later freezes the shared ones."""

    def upload(self, before: Parts, after: Parts, context: ClientContext) -> Upload:
        """Returns what the client sends, from its shared parts before and after training."""
        updates = {name: Update.between(before[name], after[name]) for name in before}
        return Upload(updates, context.examples, context.training.aggregation.upload_bytes(updates))

    def apply(self, shared: Parts, mean: Any) -> Parts:
        """Returns the server's new parts, given the weighted mean of the uploads."""
        return {name: Update(*mean[name]).added_to(part) for name, part in shared.items()}


def train_parts(
    loss: PartsLoss, parts: Parts, context: ClientContext, frozen: Collection[str], **settings: Any
) -> ClientResult:
    """Runs the local loop with one group of weights for each part that is not `frozen`."""
    learning = [name for name, part in parts.items() if name not in frozen and part.trainable]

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
    return ClientResult(
        assemble(trained.weights.groups, trained.weights.statistics), trained.loss, trained.steps
    )
