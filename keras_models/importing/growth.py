"""Gives a trained model more inputs or other outputs, and keeps what it does with the old ones."""

from collections.abc import Sequence

import keras
import numpy as np

_UNLIKELY = 2.0  # a new class starts this many logits below the mean of the others


class Ungrowable(Exception):
    """The new inputs or outputs change more than one dense layer at each end of the model."""


def grow(
    source: keras.Model, target: keras.Model, inputs: Sequence[int], outputs: Sequence[int]
) -> None:
    """Copies the weights of `source` into `target`, which has the same layers at other widths.

    Args:
        source: The trained model.
        target: The new one.
        inputs: For each value of the new table, its place in the old table, or -1. A table is the
            last part of what its dense layer takes.
        outputs: For each new output, its place among the old ones, or -1. Empty if none changes.
    """
    old, new = source.get_weights(), target.get_weights()
    if len(old) != len(new):
        raise Ungrowable
    if outputs:
        if (old[-2].ndim, old[-1].ndim, len(new[-1])) != (2, 1, len(outputs)):
            raise Ungrowable
        old[-2:] = _head(old[-2], old[-1], np.array(outputs))
    places = np.array(inputs, int)
    changed = [n for n, (a, b) in enumerate(zip(old, new, strict=True)) if a.shape != b.shape]
    if inputs and not changed and old[0].shape[:1] == (len(inputs),):
        changed = [0]  # a column that never varied now does
    for index, (theirs, ours) in enumerate(zip(old, new, strict=True)):
        if index in changed:
            before = len(ours) - len(places)  # the rows for the text or the image
            if ours.ndim > 2 or theirs.shape[1:] != ours.shape[1:] or before < 0:
                raise Ungrowable
            rows = np.concatenate([np.arange(before), np.where(places < 0, -1, before + places)])
            old[index] = np.zeros_like(ours) if ours.ndim == 2 else ours  # as a norm starts
            old[index][rows >= 0] = theirs[rows[rows >= 0]]
    target.set_weights(old)


def _head(kernel: np.ndarray, bias: np.ndarray, places: np.ndarray) -> list[np.ndarray]:
    kernel = np.hstack([kernel, kernel.mean(axis=1, keepdims=True)])
    return [kernel[:, places], np.append(bias, bias.mean() - _UNLIKELY)[places].astype(bias.dtype)]
