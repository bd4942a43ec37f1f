"""Lowers fedweave's step for a block of clients to XLA programs, which `gpu_race.py` runs.

    python benchmarks/speed/gpu_lower.py tiny cnn resnet18 --fashion F.npz --cifar C.npz --out DIR

It needs no GPU, and serves a machine that has JAX but no TensorFlow. The program is fedweave's
compiled step, joined with the loop and the sums around it, which TensorFlow otherwise runs.
"""

import argparse
import dataclasses
import functools
import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from workloads import (
    BATCH,
    FEDWEAVE_MODELS,
    RATE,
    WORKLOADS,
    Rows,
    distance,
    drawn_weights,
    load,
    sampled,
)

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights
from tff_algos import LocalOptions, use_local_runtime
from tff_algos.client.context import RoundConfig
from tff_algos.client.stacked import StackedClients
from tff_algos.core.types import ServerState
from tff_algos.core.vectorize import compiled_map
from tff_algos.rounds import blocks
from tff_algos.rounds.process import Process
from tff_algos.runtime import Block
from tff_algos.templates.averaging import AveragingRound

TRAINING = RoundConfig(LocalOptions(batch_size=BATCH, learning_rate=RATE, compile="off"), seed=0)
COMPILED = TRAINING._replace(local=dataclasses.replace(TRAINING.local, compile="on"))
BLOCK_SIZES = {"tiny": (25, 50, 200), "cnn": (1, 5, 10), "resnet18": (1, 2, 10)}
CHECKED_ROUND = 3


def lowered(function: Callable[..., Any], *examples: Any) -> str:
    """Returns StableHLO that takes the flattened arguments, and multiplies in full float32."""
    tf.config.experimental.enable_tensor_float_32_execution(False)
    compiled = tf.function(function, jit_compile=True, autograph=False)
    tensors = tf.nest.map_structure(tf.constant, examples)
    return compiled.experimental_get_compiler_ir(*tensors)(stage="stablehlo")


def plain_seed(seed: int | tf.Tensor, *path: Any) -> tf.Tensor:
    """Derives the round's seed as TensorFlow does outside a program. XLA would draw another."""
    if not isinstance(seed, int):
        return derive_seed(seed, *path)
    return compiled_map(lambda first: derive_seed(first, *path), derive_seed(seed)[None])[0]


def block_step(round: AveragingRound, sizes: tuple[int, ...], *arguments: Any) -> Any:
    """Returns a block's mean update and its weight, and then its report."""
    number, trainable, ids, x, y = arguments
    block = Block(tf.constant(sizes), {"id": tf.cast(ids, tf.int64), "x": x, "y": y})
    clients = StackedClients(COMPILED, round.network.task, number, block, round.member_spec())
    with mock.patch("tff_algos.client.stacked.derive_seed", plain_seed):
        outputs = blocks._train(round, clients, Weights(trainable, (), ()), ())
    checked = blocks._checked(round, outputs, (), clients)
    return checked.uploads["model"], checked.report


def server_step(round: AveragingRound, trainable: Any, uploads: list[Any]) -> Any:
    """Returns the weights after the mean of the blocks' updates."""
    updates, weights = zip(*uploads, strict=True)
    shares = [weight / tf.add_n(weights) for weight in weights]
    mean = tf.nest.map_structure(
        lambda *parts: tf.add_n([*map(tf.multiply, shares, parts)]), *updates
    )
    state = ServerState(0, Weights(trainable, (), ()), round.initial_optimizer(), ())
    return round.server_step(state, {"model": mean}).model.trainable


def plain_update(network: Network, start: Any, clients: list[Rows]) -> np.ndarray:
    """Runs a round as fedweave does on a CPU, one client at a time, and samples its update."""
    use_local_runtime()
    process = Process(AveragingRound(network, blocks=None), TRAINING)
    cohort = [process.client(rows, id=number) for number, rows in enumerate(clients)]
    state = process.start(Weights(start, (), ()))._replace(round=np.int32(CHECKED_ROUND))
    return sampled(start, process.next(state, cohort).state.model.trainable)


def lower(name: str, path: str, block_sizes: list[int]) -> dict[str, Any]:
    """Returns a workload's programs, and the update that they must give."""
    clients, (test, _) = load(name, path)
    model = FEDWEAVE_MODELS.get(name, WORKLOADS[name].model)
    network = Network(ModelSpec(model, test.shape[1:], 10).build())
    round = AveragingRound(network)
    moments = [(w.shape, float(w.mean()), float(w.std())) for w in network.get_weights().trainable]
    start = tuple(drawn_weights(moments))
    upload = Update(start, ()), np.float32(0)

    @functools.cache
    def program(sizes: tuple[int, ...]) -> str:
        rows = (np.zeros((sum(sizes), *part.shape[1:]), part.dtype) for part in clients[0])
        step = functools.partial(block_step, round, sizes)
        return lowered(step, np.int32(0), start, np.int32(sizes), *rows)

    def plan(size: int) -> dict[str, Any]:
        largest_first = sorted(range(len(clients)), key=lambda id: -len(clients[id][1]))
        groups = [largest_first[at : at + size] for at in range(0, len(clients), size)]
        return {
            "groups": groups,
            "blocks": [program(tuple(len(clients[id][1]) for id in ids)) for ids in groups],
            "server": lowered(functools.partial(server_step, round), start, [upload] * len(groups)),
        }

    def logits(trainable: Any, x: tf.Tensor) -> tf.Tensor:
        return network(Weights(trainable, (), ()), x).logits

    # ReLUs and pooling amplify rounding. A start that differs in its last bits shows by how much.
    nudged = tuple(np.nextafter(weight, 2 * weight) for weight in start)
    update, nudged_update = (plain_update(network, weights, clients) for weights in (start, nudged))
    return {
        "moments": moments,
        "plans": {size: plan(size) for size in block_sizes},
        "logits": lowered(logits, start, test),
        "checked_round": CHECKED_ROUND,
        "update": update.tolist(),
        "rounding": distance(nudged_update, update),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=BLOCK_SIZES)
    for flag in ("--fashion", "--cifar"):
        parser.add_argument(flag, help="an .npz with x_train, y_train, x_test and y_test")
    parser.add_argument("--blocks", nargs="+", type=int, help="how many clients a block has")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for workload in given.workloads:
        data = vars(given).get(WORKLOADS[workload].data, "")
        programs = lower(workload, data, given.blocks or BLOCK_SIZES[workload])
        (given.out / f"{workload}.json.gz").write_bytes(
            gzip.compress(json.dumps(programs).encode())
        )
