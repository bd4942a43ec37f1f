"""SWA (Izmailov et al. 2018, arXiv:1803.05407) as a client's work: it returns the mean of
checkpoints along one local run."""

import dataclasses
from typing import Any

import tensorflow as tf

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.structures import Update, Weights
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.options.local import SILO_DEFAULTS
from tff_algos.templates.averaging import AveragingMethod


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwaOptions(Options):
    snapshots: int = option(4, "Checkpoints to average, one every --local_epochs.", least=1)


class Swa(AveragingMethod[SwaOptions]):
    options_class = SwaOptions
    defaults = SILO_DEFAULTS

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        snapshots = self.options.snapshots

        def share_of(trained: ClientResult) -> Any:
            update = Update.between(weights, ClientResult.of(trained, weights).weights)
            return tf.nest.map_structure(lambda tensor: tensor / snapshots, (update, trained.loss))

        def train_on(number: tf.Tensor, last: ClientResult, mean: Any) -> Any:
            start = ClientResult.of(last, weights).weights
            trained = context.fold_in(number).train_model(
                network, start, optimizer_states=last.weights.optimizer_states
            )
            return number + 1, trained, tf.nest.map_structure(tf.add, mean, share_of(trained))

        first = context.train_model(network, weights)
        _, _, (update, loss) = tf.while_loop(
            lambda number, *_: number < snapshots, train_on, (1, first, share_of(first))
        )
        return ClientResult(update.added_to(weights), loss, snapshots * first.steps)
