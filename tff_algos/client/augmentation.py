"""Random changes to a batch of encoded rows. Each is a function of its seed."""

from collections.abc import Sequence

import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core.random import derive_seed

_SHIFT = 1 / 8  # of a side: the usual 4 pixels of 32
_MASKED = 0.1


def augment(x: tf.Tensor, kinds: Sequence[str], seed: tf.Tensor) -> tf.Tensor:
    """Applies the named kinds of augmentation to a batch."""
    require_fitting(kinds, images=x.shape.rank == 4)
    for number, (kind, change) in enumerate(_CHANGES.items()):
        if kind in kinds:
            x = tf.ensure_shape(change(x, derive_seed(seed, number)), x.shape)
    return x


def require_fitting(kinds: Sequence[str], *, images: bool) -> None:
    """Refuses the kinds that need images, unless the model reads `images`."""
    if not images and (unfit := [kind for kind in kinds if kind != "mask"]):
        raise InputError(
            f"--augment {unfit[0]} needs a model that reads images alone. Try mask, or none."
        )


def _flip(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    chosen = tf.random.stateless_uniform([tf.shape(x)[0], 1, 1, 1], seed) < 0.5
    return tf.where(chosen, tf.reverse(x, [2]), x)


def _shift(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Shifts each image by a few pixels, and repeats its edge in what is uncovered."""
    for axis in (1, 2):
        side = x.shape[axis]
        most = max(round(side * _SHIFT), 1)
        moves = tf.random.stateless_uniform(
            [tf.shape(x)[0], 1], derive_seed(seed, axis), -most, most + 1, tf.int32
        )
        x = tf.gather(
            x, tf.clip_by_value(tf.range(side) + moves, 0, side - 1), axis=axis, batch_dims=1
        )
    return x


def _mask(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Sets random entries to zero, which means mid-grey, a column's mean, or no token."""
    return tf.where(tf.random.stateless_uniform(tf.shape(x), seed) < _MASKED, tf.zeros_like(x), x)


_CHANGES = {"flip": _flip, "shift": _shift, "mask": _mask}
