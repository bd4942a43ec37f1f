"""Builds LSS as a whole process, or as a part for TFF's own composer."""

import collections
import functools
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import ModelFn, Network
from keras_models.merging.rules import content_id
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core.examples import as_tensors
from tff_algos.core.types import at_clients, travelling_bytes
from tff_algos.methods.lss.method import LssOptions, in_blocks, superior_soup
from tff_algos.options.local import SILO_TRAINING, LocalOptions
from tff_algos.rounds.process import Process
from tff_algos.rounds.round import ClientOutput
from tff_algos.rounds.step import assess, metrics_of
from tff_algos.templates.averaging import AveragingRound


def build_lss(
    model_fn: ModelFn,
    *,
    options: LssOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> Process:
    """Builds LSS as a whole process.

    Args:
        model_fn: Returns a built Keras model, which should be pretrained.
        options: The options of LSS.
        local: How each member of a pool trains. By default, as in `fedweave train --method lss`.
        seed: Decides the clients' shuffles, dropout and interpolation.
        aggregator: A `tff.aggregators` factory that replaces the weighted mean.
        server_optimizer: Applies the mean update. By default the update is added as it is.
        strategy: A `tf.distribute` strategy that splits each batch over devices.
        task: What the model predicts. By default, classes.
        loss: The name of a Keras loss, or a function, that replaces the task's loss.

    Returns:
        A `LearningProcess` with `next: (S@SERVER, {<id, x[?, ...], y[?]>}@CLIENTS ->
        <state=S@SERVER, metrics@SERVER>)`.
    """
    network, options = Network(for_task(model_fn, task, loss)()), options or LssOptions()
    round = AveragingRound(
        network,
        functools.partial(superior_soup, options=options),
        in_blocks(network, options),
        aggregator=aggregator,
        server_optimizer=server_optimizer,
    )
    return Process(round, RoundConfig(local or LocalOptions(**SILO_TRAINING), seed, strategy))


def build_lss_client_work(
    model_fn: ModelFn,
    element_spec: Any,
    *,
    options: LssOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    task: str | None = None,
    loss: Loss | None = None,
) -> tff.learning.templates.ClientWorkProcess:
    """Builds LSS's client work, for `tff.learning.templates.compose_learning_process`.

    As in TFF's own client works, the update is the trainable weights before training minus those
    after it. So batch-norm statistics stay as they were, whereas `build_lss` averages them.

    Args:
        model_fn: Returns a built Keras model.
        element_spec: The spec of a dataset's elements: `(x, y)` or `{"x", "y"}`, batched or not.
        options: The options of LSS.
        local: How each member of a pool trains. By default, as in `fedweave train --method lss`.
        seed: Decides the clients' shuffles, dropout and interpolation.
        task: What the model predicts. By default, classes.
        loss: The name of a Keras loss, or a function, that replaces the task's loss.

    Returns:
        A process with `next: (round@SERVER, {ModelWeights}@CLIENTS, {element*}@CLIENTS ->
        <state=round@SERVER, result={<update, update_weight>}@CLIENTS, measurements@SERVER>)`.
    """
    network, settings = Network(for_task(model_fn, task, loss)()), options or LssOptions()
    training = RoundConfig(local or LocalOptions(**SILO_TRAINING), seed)
    weights_spec = tff.learning.models.ModelWeights(
        *(
            [tf.TensorSpec(variable.shape, variable.dtype) for variable in group]
            for group in (network.model.trainable_weights, network.model.non_trainable_weights)
        )
    )
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(element_spec))
    model_bytes = travelling_bytes(network.weight_spec)

    @tff.tensorflow.computation(weights_spec, data_type, tf.int32)
    def work(model: Any, dataset: tf.data.Dataset, round_number: tf.Tensor) -> Any:
        x, y = as_tensors(dataset, network)
        client = {"id": content_id(x), "x": x, "y": y}  # TFF's clients have no id
        start = network.sort_weights(model.trainable, model.non_trainable)
        context = training.client_context(client, round_number, network.task)
        done = superior_soup(network, start, context, settings)
        update = list(map(tf.subtract, start.trainable, done.weights.trainable))
        output = ClientOutput({}, done.loss, done.steps, (), model_bytes, model_bytes)
        _, report = assess(output, context.rows_held, context.fault)
        return tff.learning.templates.ClientResult(update, context.examples), report

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_value(np.int32(0), tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        at_clients(weights_spec),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def next_fn(state: Any, weights: Any, data: Any) -> Any:
        result, report = tff.federated_map(work, (weights, data, tff.federated_broadcast(state)))
        metrics = tff.federated_map(
            tff.tensorflow.computation(metrics_of), tff.federated_sum(report)
        )
        return tff.templates.MeasuredProcessOutput(
            tff.federated_map(tff.tensorflow.computation(lambda count: count + 1), state),
            result,
            tff.federated_zip(collections.OrderedDict(train=metrics)),
        )

    return tff.learning.templates.ClientWorkProcess(initialize, next_fn)
