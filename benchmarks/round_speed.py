"""A FedAvg round on fedweave, on stock TFF and on bare `tf.function`s, side by side.

The work is 10 clients of 512 images of 28×28×1, batch 32, plain SGD. Each contender runs in a
process of its own, and they take turns, so that a noisy machine slows them alike.

Stock TFF's worker listens on every interface, so keep it off the network:

    unshare -rn sh -c 'ip link set lo up && python benchmarks/round_speed.py fashion_mnist.npz'
"""

import argparse
import multiprocessing
import os
import queue
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

CLIENTS, EXAMPLES, BATCH, RATE = 10, 512, 32, 0.05
Data = list[tuple[np.ndarray, np.ndarray]]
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
    cores = len(os.sched_getaffinity(0))

    def trainer() -> Callable[..., Any]:
        model = model_fn()

        @tf.function
        def train(weights: list[Any], x: Any, y: Any) -> list[Any]:
            for variable, value in zip(model.weights, weights, strict=True):
                variable.assign(value)
            for at in tf.range(0, EXAMPLES, BATCH):
                with tf.GradientTape() as tape:
                    logits = model(x[at : at + BATCH])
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
    for _ in range(cores):
        idle.put(trainer())
    pool = ThreadPoolExecutor(cores)

    def client(rows: tuple[Any, Any]) -> list[Any]:
        train = idle.get()
        trained = train(weights, *rows)
        idle.put(train)
        return trained

    def run() -> None:
        weights[:] = [
            tf.add_n(own) / CLIENTS for own in zip(*pool.map(client, cohort), strict=True)
        ]

    return run, lambda: weights


def serve(contender: Callable[..., Contender], model: str, path: str, pipe: Any) -> None:
    """Times a round for each True received. Then sends the accuracy on the test split."""
    from keras_models.architectures import ModelSpec

    file = np.load(path)
    x = file["x_train"][: CLIENTS * EXAMPLES].astype(np.float32) / 255 - 0.5
    y = file["y_train"][: len(x)].astype(np.int32)
    model_fn = ModelSpec(model, x.shape[1:], 10).build
    run, weights = contender(
        model_fn, list(zip(np.split(x, CLIENTS), np.split(y, CLIENTS), strict=True))
    )
    while pipe.recv():
        started = time.perf_counter()
        run()
        pipe.send(time.perf_counter() - started)
    trained = model_fn()
    trained.set_weights(list(weights()))
    guesses = trained(file["x_test"][:2000] / 255 - 0.5).numpy().argmax(axis=1)
    pipe.send(np.mean(guesses == file["y_test"][:2000]))


def compare(model: str, path: str, rounds: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for contender in (stock_tff, fedweave, bare_functions):
        pipes[contender.__name__], theirs = spawn.Pipe()
        processes.append(spawn.Process(target=serve, args=(contender, model, path, theirs)))
        processes[-1].start()
        theirs.close()

    def ask(name: str, another_round: bool) -> float:
        time.sleep(0.3)  # or one contender would pay for the clean-up of the one before
        pipes[name].send(another_round)
        return pipes[name].recv()

    seconds = [{name: ask(name, True) for name in pipes} for _ in range(2 + rounds)][2:]
    medians = {name: statistics.median(turn[name] for turn in seconds) for name in pipes}
    for name, median in medians.items():
        ratio = medians["stock_tff"] / median
        print(f"| {model} | {name} | {median:.3f} | {ratio:.1f}× | {ask(name, False):.1%} |")
    for process in processes:
        process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("npz", help="Fashion-MNIST or MNIST: x_train, y_train, x_test, y_test")
    parser.add_argument("--rounds", type=int, default=20, help="timed, after two to warm up")
    arguments = parser.parse_args()
    print("| model | contender | seconds a round | against stock TFF | accuracy |")
    print("|---|---|---|---|---|")
    for model_name in ("mlp", "cnn"):
        compare(model_name, arguments.npz, arguments.rounds)
