"""FedAvg: McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data", arXiv:1602.05629."""

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import ModelFn, Network
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.options.local import LocalOptions
from tff_algos.rounds.process import Process
from tff_algos.templates.averaging import AveragingMethod, AveragingRound, supervised_update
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
    """Builds FedAvg: clients train the server's model, and their updates are averaged by examples.

    Args:
        model_fn: Returns a built Keras model. Training starts from its weights.
        local: How each client trains.
        seed: Decides the clients' shuffles and dropout.
        aggregator: A `tff.aggregators` factory that replaces the weighted mean.
        server_optimizer: A `tff.learning.optimizers` optimizer that applies the mean update. By
            default the update is added as it is.
        strategy: A `tf.distribute` strategy that splits each batch over devices.
        task: What the model predicts. By default, classes.
        loss: The name of a Keras loss, or a function, that replaces the task's loss.

    Returns:
        A `LearningProcess` with `next: (S@SERVER, {<id, x[?, ...], y[?]>}@CLIENTS ->
        <state=S@SERVER, metrics@SERVER>)`. Its `get_model_weights` gives `Weights(trainable,
        statistics, frozen)`, which `process.network.set_weights` writes into the Keras model.
    """
    network = Network(for_task(model_fn, task, loss)())
    round = AveragingRound(network, aggregator=aggregator, server_optimizer=server_optimizer)
    return Process(round, RoundConfig(local or LocalOptions(), seed, strategy))


class FedAvg(AveragingMethod[OptionsT]):
    client_update = staticmethod(supervised_update)
    trains_in_blocks = True
