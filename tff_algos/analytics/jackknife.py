"""Standard errors of any metric, which a client computes without a row's score leaving it."""

from collections.abc import Callable

import tensorflow as tf

GROUPS = 20


def standard_errors(
    scores_without: Callable[[tf.Tensor], dict[str, tf.Tensor]], rows: tf.Tensor
) -> dict[str, tf.Tensor]:
    """The delete-a-group jackknife, for each scalar score. `scores_without` takes a mask of the
    rows to leave out."""
    count = tf.minimum(rows, GROUPS)
    groups = tf.argsort(tf.random.stateless_uniform([rows], (0, 0))) % count
    names: list[str] = []

    def scalars(group: tf.Tensor) -> tf.Tensor:
        found = scores_without(tf.equal(groups, group))
        names[:] = [name for name, score in found.items() if not score.shape.rank]
        return tf.stack([found[name] for name in names])

    each = tf.map_fn(scalars, tf.range(count), fn_output_signature=tf.float64)
    errors = tf.sqrt(tf.cast(count - 1, tf.float64) * tf.math.reduce_variance(each, axis=0))
    return {name: errors[at] for at, name in enumerate(names)}
