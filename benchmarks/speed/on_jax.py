"""The `mlp` workloads in JAX: a whole round as one compiled function, vectorised over clients."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from workloads import BATCH, RATE, Rows, Turns, load


def logits(weights: Any, x: Any) -> Any:
    return jax.nn.relu(x @ weights[0] + weights[1]) @ weights[2] + weights[3]


def loss(weights: Any, x: Any, y: Any, is_real: Any) -> Any:
    each = -jnp.take_along_axis(jax.nn.log_softmax(logits(weights, x)), y[:, None], axis=1)[:, 0]
    return each @ is_real / jnp.maximum(is_real.sum(), 1)


def train(weights: Any, batches: Any) -> Any:
    def step(weights: Any, batch: Any) -> Any:
        return jax.tree.map(
            lambda w, g: w - RATE * g, weights, jax.grad(loss)(weights, *batch)
        ), None

    return jax.lax.scan(step, weights, batches)[0]


@jax.jit
def run_round(weights: Any, batches: Any) -> Any:
    trained, sizes = jax.vmap(train, (None, 0))(weights, batches), batches[2].sum((1, 2))
    return jax.tree.map(lambda stack: jnp.tensordot(sizes / sizes.sum(), stack, 1), trained)


def padded(clients: list[Rows]) -> list[Any]:
    """Returns x, y and a mask, each as [clients, steps, batch, ...]."""
    longest = max(len(y) for _, y in clients)
    width, steps = min(BATCH, longest), -(-longest // BATCH)

    def in_batches(rows: np.ndarray) -> np.ndarray:
        padding = np.zeros((steps * width - len(rows), *rows.shape[1:]), rows.dtype)
        return np.concatenate([rows, padding]).reshape(steps, width, *rows.shape[1:])

    parts = ((x.reshape(len(x), -1), y, np.ones(len(y), np.float32)) for x, y in clients)
    return [
        jnp.asarray(np.stack([*map(in_batches, arrays)])) for arrays in zip(*parts, strict=True)
    ]


def main(name: str, path: str) -> None:
    clients, (x, y) = load(name, path)
    batches, x, random = padded(clients), x.reshape(len(x), -1), np.random.default_rng(0)
    weights = []
    for shape in ((x.shape[1], 200), (200, 10)):
        kernel = random.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))
        weights += [np.float32(kernel), np.zeros(shape[1], np.float32)]

    def accuracy() -> float:
        return np.mean(logits(weights, x).argmax(axis=1) == y)

    turns = Turns()
    while turns.between_rounds(accuracy):
        weights[:] = jax.block_until_ready(run_round(weights, batches))


main(*sys.argv[1:])
