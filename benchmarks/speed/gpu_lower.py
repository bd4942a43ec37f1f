"""Lowers fedweave's step for a block of clients to XLA programs, which `gpu_race.py` runs.

    python benchmarks/speed/gpu_lower.py tiny cnn resnet18 --fashion F.npz --cifar C.npz --out DIR

It needs no GPU. The model, loss, optimizer, loop over batches, check for NaN and server's step are
fedweave's own. XLA can't compile them as they are, so three things change here: the loop is
unrolled for the block's sizes, without its `tf.cond`; shuffles are drawn for all clients at once;
and the clients' convolutions become one grouped convolution.
"""

import argparse
import functools
import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops.parallel_for import pfor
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
from keras_models.core.structures import Update, Weights
from tff_algos import LocalOptions, use_local_runtime
from tff_algos.client import stacked
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import ServerState
from tff_algos.rounds import blocks
from tff_algos.rounds.process import Process
from tff_algos.runtime import Block
from tff_algos.templates.averaging import AveragingRound

TRAINING = RoundConfig(LocalOptions(batch_size=BATCH, learning_rate=RATE), seed=0)
BLOCK_SIZES = {"tiny": (25, 50, 200), "cnn": (1, 5, 10), "resnet18": (1, 2, 10)}
CHECKED_ROUND = 3
Pair = tuple[Any, Any]  # 128 bits, as two uint64 tensors


def philox(key: Any, counter: Pair) -> Pair:
    """Computes Philox4x32-10, TensorFlow's generator, for any number of keys at once."""

    def halves(number: Any) -> Pair:
        return number & (2**32 - 1), tf.bitwise.right_shift(number, 32)

    (k0, k1), (a, b), (c, d) = map(halves, (key, *counter))
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = halves(a * 0xD2511F53), halves(c * 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = halves(k0 + 0x9E3779B9)[0], halves(k1 + 0xBB67AE85)[0]
    return a + b * 2**32, c + d * 2**32


def random_bits(seed: Pair, position: Any) -> Pair:
    """Returns the bits at `position` of the stream that a stateless op draws from on a CPU."""
    key, counter = philox(tf.constant(0x02461E293EC8F720, tf.uint64), seed)
    return philox(key, (tf.cast(position, tf.uint64), counter))


class CompiledClients(stacked.StackedClients):
    """Draws the plain step's shuffles. Compiled, TensorFlow's random ops give other numbers."""

    def _shuffles(self, epoch: int) -> tuple[tf.Tensor, tf.Tensor]:
        sizes, ids = self.block.sizes, self.block.values["id"][:, None]
        seed = tf.unstack(tf.constant([self.training.seed, 0], tf.uint64))
        for number in (self.round, ids, epoch):  # as `derive_seed` does
            seed = random_bits(seed, 0)[0], tf.cast(number, tf.uint64)
        words = tf.stack(random_bits(seed, tf.range((sizes[0] + 3) // 4)), -1)
        words = tf.reshape(tf.bitcast(words, tf.int32), [sizes.shape[0], -1])[:, : sizes[0]]
        draws = tf.where(tf.sequence_mask(sizes), words & (2**23 - 1), 2**23)  # a float's mantissa
        order = tf.cumsum(sizes, exclusive=True)[:, None] + tf.argsort(draws, stable=True)
        return tf.cast(tf.concat([seed[0], seed[1] + 0 * seed[0]], 1), tf.int64), order


def unrolled(end: Any, body: Callable[..., Any], carried: Any) -> Any:
    """Does what `loop.repeat` does while tracing, so that each step may have its own shapes."""
    counter, end = 0, try_evaluate_constant(tf.convert_to_tensor(end))
    while counter < end:
        counter, carried = body(counter, carried)
    return carried


def replace_first(count: tf.Tensor, stacks: Any, rows: Any) -> Any:
    """Leaves out fedweave's `tf.cond`, whose branches differ in shape and make XLA's dynamic."""
    return tf.nest.map_structure(lambda old, new: tf.concat([new, old[count:]], 0), stacks, rows)


def grouped_convolution(op: Any) -> Any:
    """Vectorises a convolution or its gradient, with a group of channels for each client."""
    clients, arguments = op.pfor.loop_len_vector[0], []
    for index, operand in enumerate(op.inputs):
        if operand.t.dtype.is_integer:  # the result's shape
            arguments.append(operand.t * [1, 1, 1, clients])
        else:
            op.stack_inputs([index])
            moved = tf.transpose(op.stacked_input(index), [1, 2, 3, 0, 4])
            arguments.append(tf.reshape(moved, [*tf.unstack(tf.shape(moved)[:3]), -1]))
    joined = pfor._create_op(op.op_type, arguments, [tf.float32], op.op.node_def.attr).outputs[0]
    apart = tf.reshape(joined, [*tf.unstack(tf.shape(joined)[:3]), clients, -1])
    return pfor.wrap(tf.transpose(apart, [3, 0, 1, 2, 4]), True)


def lowered(function: Callable[..., Any], *examples: Any) -> str:
    """Returns StableHLO that takes the flattened arguments, and multiplies in full float32."""
    tf.config.experimental.enable_tensor_float_32_execution(False)
    kinds = "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"
    with (
        mock.patch.multiple(stacked, repeat=unrolled, _replace_first=replace_first),
        mock.patch.dict(pfor._pfor_converter_registry, dict.fromkeys(kinds, grouped_convolution)),
    ):
        compiled = tf.function(function, jit_compile=True, autograph=False)
        tensors = tf.nest.map_structure(tf.constant, examples)
        return compiled.experimental_get_compiler_ir(*tensors)(stage="stablehlo")


def block_step(round: AveragingRound, sizes: tuple[int, ...], *arguments: Any) -> Any:
    """Returns a block's mean update and its weight, and then its report."""
    number, trainable, ids, x, y = arguments
    block = Block(tf.constant(sizes), {"id": tf.cast(ids, tf.int64), "x": x, "y": y})
    clients = CompiledClients(TRAINING, round.network.task, number, block, round.member_spec())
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
