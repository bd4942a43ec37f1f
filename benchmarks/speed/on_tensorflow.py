"""The workload on fedweave, on stock TFF, or on bare `tf.function`s without TFF: the floor."""

import queue
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from workloads import BATCH, CORES, RATE, WORKLOADS, Rows, Turns, load

from keras_models.architectures.spec import ModelSpec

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

    use_local_runtime()
    process = build_fedavg(model_fn, local=LocalOptions(batch_size=BATCH, learning_rate=RATE))
    cohort = [process.client(rows, id=number) for number, rows in enumerate(data)]
    return stepping(process, cohort)


def stock_tff(model_fn: Callable[[], Any], data: Data) -> Contender:
    import tensorflow as tf
    import tensorflow_federated as tff

    from tff_algos.runtime import ReferenceRuntime  # TFF's own worker, made to end with us

    tff.framework.set_default_context(ReferenceRuntime())
    cohort = [tf.data.Dataset.from_tensor_slices(rows).batch(BATCH) for rows in data]
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            model_fn(), tf.keras.losses.SparseCategoricalCrossentropy(True), cohort[0].element_spec
        ),
        tff.learning.optimizers.build_sgdm(RATE),
    )
    return stepping(process, cohort)


def bare_functions(model_fn: Callable[[], Any], data: Data) -> Contender:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)

    def trainer() -> Callable[..., Any]:
        model = model_fn()

        @tf.function
        def train(weights: list[Any], x: Any, y: Any) -> list[Any]:
            for variable, value in zip(model.weights, weights, strict=True):
                variable.assign(value)
            for at in tf.range(0, len(y), BATCH):
                with tf.GradientTape() as tape:
                    logits = model(x[at : at + BATCH], training=True)
                    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                        y[at : at + BATCH], logits
                    )
                    loss = tf.reduce_mean(losses)
                for variable, gradient in zip(
                    model.weights, tape.gradient(loss, model.weights), strict=True
                ):
                    tf.raw_ops.ResourceApplyGradientDescent(
                        var=variable.handle, alpha=RATE, delta=gradient
                    )
            return [variable.read_value() for variable in model.weights]

        return train.get_concrete_function(weights, *cohort[0])

    weights = [tf.constant(array) for array in model_fn().get_weights()]
    cohort = [tuple(map(tf.constant, rows)) for rows in data]
    idle: queue.Queue[Any] = queue.Queue()
    for _ in range(CORES):
        idle.put(trainer())
    pool = ThreadPoolExecutor(CORES)

    def client(rows: tuple[Any, Any]) -> list[Any]:
        train = idle.get()
        trained = train(weights, *rows)
        idle.put(train)
        return trained

    def run() -> None:
        weights[:] = [
            tf.add_n(own) / len(cohort) for own in zip(*pool.map(client, cohort), strict=True)
        ]

    return run, lambda: weights


def main(contender: str, name: str, path: str) -> None:
    clients, (x, y) = load(name, path)
    model = {"resnet8": "resnet8-16+gn"}.get(name, WORKLOADS[name].model)
    model_fn = ModelSpec(model, x.shape[1:], 10).build
    run, weights = globals()[contender](model_fn, clients)

    def accuracy() -> float:
        trained = model_fn()
        trained.set_weights(list(weights()))
        return np.mean(trained.predict(x, 100, verbose=0).argmax(axis=1) == y)

    turns = Turns()
    while turns.between_rounds(accuracy):
        run()


main(*sys.argv[1:])
