"""Trains the initial model of every method centrally, on the server's own rows."""

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import Weights
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import ClientResult
from tff_algos.options.local import Compile, LocalOptions

_STAGES = 10
_BATCH_SIZE, _WINDOWS_IN_A_BATCH = 32, 8


def pretrain(
    network: Network,
    x: np.ndarray | tf.Tensor,
    y: np.ndarray | tf.Tensor,
    *,
    steps: int,
    seed: int,
    rate: float | None = None,
    strategy: tf.distribute.Strategy | None = None,
    compile: Compile = "auto",
) -> Iterator[Weights]:
    """Yields the weights after each of up to ten stages, for the caller to choose among.

    It runs whole epochs, about `steps` steps in all. It ignores the run's local options, so
    that methods with different options still start from the same model.
    """
    batch_size = _WINDOWS_IN_A_BATCH if network.task.positions else _BATCH_SIZE
    batches = math.ceil(len(y) / batch_size)
    epochs = math.ceil(steps / batches)
    stages = min(_STAGES, epochs)
    local = LocalOptions(
        local_epochs=round(epochs / stages),
        steps_per_epoch=steps if network.task.positions and steps < batches else 0,
        batch_size=batch_size,
        optimizer="adam",
        learning_rate=rate,
        compile=compile,
    )
    training = RoundConfig(local, seed, strategy)

    @training.computation(network.weight_spec, *network.rows_spec, tf.int32)
    def stage(
        training: RoundConfig, weights: Weights, x: tf.Tensor, y: tf.Tensor, index: tf.Tensor
    ) -> Weights:
        context = training.client_context({"id": index, "x": x, "y": y}, -1, network.task)
        return ClientResult.of(context.train_model(network, weights), weights).weights

    weights = network.get_weights()
    for index in range(stages):
        weights = stage(weights, x, y, index)
        yield weights
