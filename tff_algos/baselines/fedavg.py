"""FedAvg: McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data", arXiv:1602.05629."""

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import ModelFn, Network
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.client.blocks import OneRun
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core.process import Process
from tff_algos.options.local import LocalOptions
from tff_algos.templates.averaging import AveragingMethod, build_averaging, supervised_update
from tff_algos.templates.method import OptionsT


def build_fedavg(
    model_fn: ModelFn,
    *,
    local: LocalOptions | None = None,
    seed: int = 0,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> Process:
    """Clients train the server's model, and their updates are averaged by example count.

    `next: (S@SERVER, {<id, x[?, ...], y[?]>}@CLIENTS -> <state=S@SERVER, metrics@SERVER>)`

    `get_model_weights` gives `Weights(trainable, statistics, frozen)`, and
    `process.network.set_weights` writes them into `process.network.model`.
    """
    return build_averaging(
        Network(for_task(model_fn, task, loss)()),
        supervised_update,
        RoundConfig(local or LocalOptions(), seed, strategy),
        block_update=OneRun(supervised_update),
        aggregator=aggregator,
        server_optimizer=server_optimizer,
    )


class FedAvg(AveragingMethod[OptionsT]):
    client_update = staticmethod(supervised_update)
    trains_in_blocks = True
