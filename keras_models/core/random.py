"""Reproducible first weights, also from code that passes no seed."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """An unseeded Keras initializer asks Python's generator, unless `set_random_seed` has given
    Keras one of its own. TensorFlow's global seed is left alone: privacy noise must not repeat."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        for library in ("keras", "tf_keras"):
            if backend := sys.modules.get(f"{library}.src.backend"):
                own = mock.patch.object(backend._SEED_GENERATOR, "generator", None, create=True)
                stack.enter_context(own)
        yield


def derive_seed(seed: Any, *path: Any) -> tf.Tensor:
    """The int64[2] seed that lies along `path` (such as round, client, step) from `seed`."""
    derived = tf.constant([seed, 0], tf.int64) if isinstance(seed, int) else seed
    for step in path:
        derived = tf.random.experimental.stateless_fold_in(derived, tf.cast(step, tf.int64))
    return derived
