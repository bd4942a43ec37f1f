"""Reproducible first weights, also from code that passes no seed."""

import contextlib
import random
import sys
from collections.abc import Iterator
from unittest import mock

import numpy as np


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
