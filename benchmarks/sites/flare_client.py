"""The client of FLARE's own FedAvg: one epoch of the mlp, as a single graph."""

import json
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from nvflare.apis.executor import Executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

ROWS, BATCH = 512, 32
SHAPES = {"w1": (784, 200), "b1": (200,), "w2": (200, 10), "b2": (10,)}
tf.config.threading.set_intra_op_parallelism_threads(1)


@tf.function
def epoch(weights: list[tf.Tensor], x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    for batch in tf.reshape(tf.random.shuffle(tf.range(ROWS)), [-1, BATCH]):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            w1, b1, w2, b2 = weights
            logits = tf.nn.relu(tf.gather(x, batch) @ w1 + b1) @ w2 + b2
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.gather(y, batch), logits)
            loss = tf.reduce_mean(losses)
        gradients = tape.gradient(loss, weights)
        weights = [weights[at] - 0.01 * gradients[at] for at in range(len(SHAPES))]
    return weights


class Mlp(Executor):
    """Writes the time at which each round began to `times`/SITE.json."""

    def __init__(self, images: str, times: str) -> None:
        super().__init__()
        self._images, self._folder, self._times, self._rows = Path(images), Path(times), [], ()

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, *_: object
    ) -> Shareable:
        site, given = fl_ctx.get_identity_name(), FLModelUtils.from_shareable(shareable).params
        self._times.append(time.monotonic())
        (self._folder / f"{site}.json").write_text(json.dumps(self._times))
        if not self._rows:
            with np.load(self._images / f"{site}.npz") as file:
                x = np.float32(file["x"][:ROWS].reshape(ROWS, -1) / 255 - 0.5)
                self._rows = tf.constant(x), tf.constant(file["y"][:ROWS])
        draws = np.random.default_rng(0)
        given = given or {name: draws.normal(0, 0.03, shape) for name, shape in SHAPES.items()}
        trained = epoch([tf.constant(given[name], tf.float32) for name in SHAPES], *self._rows)
        weights = {name: tensor.numpy() for name, tensor in zip(SHAPES, trained, strict=True)}
        meta = {"NUM_STEPS_CURRENT_ROUND": ROWS // BATCH}
        return FLModelUtils.to_shareable(FLModel(ParamsType.FULL, weights, meta=meta))
