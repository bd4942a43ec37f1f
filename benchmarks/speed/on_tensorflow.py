"""The workload on fedweave, or on stock TFF."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from workloads import BATCH, FEDWEAVE_MODELS, RATE, WORKLOADS, Rows, Turns, check_device, load

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.random import derive_seed

Data = list[Rows]
Contender = tuple[Callable[[], None], Callable[[], list[Any]]]  # run a round; get the weights


def stepping(process: Any, cohort: list[Any]) -> Contender:
    state = process.initialize()

    def run() -> None:
        nonlocal state
        state = process.next(state, cohort).state

    return run, lambda: process.get_model_weights(state).trainable


def fedweave(model_fn: Callable[[], Any], data: Data) -> Contender:
    from tff_algos import LocalOptions, build_fedavg, use_local_runtime
    from tff_algos.runtime import gpus

    use_local_runtime()
    check_device("fedweave", bool(gpus()))
    process = build_fedavg(model_fn, local=LocalOptions(batch_size=BATCH, learning_rate=RATE))
    cohort = [process.client(rows, id=number) for number, rows in enumerate(data)]
    return stepping(process, cohort)


def stock_tff(model_fn: Callable[[], Any], data: Data) -> Contender:
    import tensorflow as tf
    import tensorflow_federated as tff

    from tff_algos.runtime import ReferenceRuntime  # TFF's own worker, made to end with us

    tff.framework.set_default_context(ReferenceRuntime())
    cohort = [tf.data.Dataset.from_tensor_slices(rows).batch(BATCH) for rows in data]
    network = Network(model_fn())  # `from_keras_model` takes no Keras 3 model
    start = network.get_weights()

    @tf.function
    def predict(weights: Any, x: tf.Tensor, training: bool = True) -> tf.Tensor:
        given = start._replace(trainable=tuple(weights[0]))
        return network(given, x, derive_seed(0) if training else None).logits

    def loss(logits: tf.Tensor, y: tf.Tensor, sample_weight: None = None) -> tf.Tensor:
        return tf.reduce_mean(network.task.loss(y, logits))

    model = tff.learning.models.FunctionalModel(
        initial_weights=(start.trainable, ()),
        predict_on_batch_fn=predict,
        loss_fn=loss,
        input_spec=cohort[0].element_spec,
    )
    sgd = tff.learning.optimizers.build_sgdm(RATE)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, sgd)
    return stepping(process, cohort)


def main(contender: str, name: str, path: str) -> None:
    clients, (x, y) = load(name, path)
    model = FEDWEAVE_MODELS.get(name, WORKLOADS[name].model)
    model_fn = ModelSpec(model, x.shape[1:], 10).build
    run, weights = globals()[contender](model_fn, clients)

    built_once = functools.cache(model_fn)

    def accuracy() -> float:
        trained = built_once()
        trained.set_weights(list(weights()))
        logits = [trained(part) for part in np.split(x, 10)]
        return np.mean(np.concatenate(logits).argmax(axis=1) == y)

    turns = Turns()
    while turns.between_rounds(accuracy):
        run()


main(*sys.argv[1:])
