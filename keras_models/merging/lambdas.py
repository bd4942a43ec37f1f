"""Parses λ, the weights of the task vectors in a merge. Imports no TensorFlow."""

from collections.abc import Sequence

import numpy as np

from keras_models.base.errors import InputError


def parse_lambdas(texts: Sequence[str], shape: tuple[int, ...], expected: str) -> np.ndarray:
    """Returns the numbers as float32 of `shape`, scaled to sum to 1 along the last axis. An error
    tells the user that they must be `expected`, such as "3 numbers"."""
    try:
        values = np.array([float(text) for text in texts]).reshape(shape)
    except ValueError:
        raise InputError(f"lambdas must be {expected}, not {','.join(texts)!r}.") from None
    totals = values.sum(axis=-1, keepdims=True)
    if not (np.isfinite(values).all() and (values >= 0).all() and (totals > 0).all()):
        raise InputError(f"lambdas can't be negative or all zero, as in {','.join(texts)!r}.")
    return (values / totals).astype(np.float32)
