"""The workload on fedweave, or on stock TFF."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from workloads import BATCH, RATE, WORKLOADS, Rows, Turns, load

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


def main(contender: str, name: str, path: str) -> None:
    clients, (x, y) = load(name, path)
    model = {"resnet8": "resnet8-16+gn"}.get(name, WORKLOADS[name].model)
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
