"""Seeds: for a model's initial weights, and for random draws inside a graph."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_models.core.stateless import without_global_seed


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Makes unseeded Keras initializers follow `seed` inside the block."""
    with without_global_seed(), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        yield


def derive_seed(seed: int | tf.Tensor, *path: int | tf.Tensor) -> tf.Tensor:
    """Folds each number of `path` (such as round, client, step) into `seed`. Returns int64[2]."""
    derived = tf.constant([seed, 0], tf.int64) if isinstance(seed, int) else seed
    for step in path:
        derived = tf.random.experimental.stateless_fold_in(derived, tf.cast(step, tf.int64))
    return derived
