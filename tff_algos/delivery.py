"""What becomes of a client's update on its way to the aggregator, whatever the method."""

from typing import Any, NamedTuple

import tensorflow as tf

from tff_algos.rounds import Report, when
from tff_algos.visits import Visit


class Delivered(NamedTuple):
    value: Any  # zeros unless it counts
    counts: tf.Tensor  # it arrived, and is finite
    report: Report

    def weight(self, wanted: tf.Tensor) -> tf.Tensor:
        return tf.where(self.counts, wanted, 0.0)


def deliver(visit: Visit, value: Any, report: Report, kept: Any = ()) -> Delivered:
    """Corrupts, checks and clips `value`, a structure of float tensors.

    `kept` is what the client would keep for its next round. It must be finite too.
    """
    fate, clip = visit.fate, visit.training.aggregation.plain_clip
    if fate.distortion is not None:
        value = tf.nest.map_structure(lambda tensor: fate.distortion * tensor, value)
    # A sum of squares also catches numbers so large that clipping or weighing them would overflow.
    finite = tf.math.is_finite(report.loss_sum + _squares((value, kept)))
    arrived = tf.logical_not(fate.drops_out)
    counts = arrived & finite
    value = tf.cond(counts, lambda: value, lambda: tf.nest.map_structure(tf.zeros_like, value))
    if clip:
        value = clipped(value, clip)
    void = report._replace(examples=tf.zeros([], tf.int64), loss_sum=tf.zeros([]))
    report = when(counts, report, void)._replace(
        empty_clients=report.empty_clients * tf.cast(counts, tf.int64),
        dropped_clients=tf.cast(fate.drops_out, tf.int64),
        stragglers=tf.cast(fate.straggles, tf.int64),
        rejected_updates=tf.cast(arrived & ~finite, tf.int64),
        bytes_up=report.bytes_up * tf.cast(arrived, tf.int64),
    )
    return Delivered(value, counts, report)


def clipped(value: Any, norm: float) -> Any:
    """Scaled down as a whole, if it is longer than `norm`."""
    return tf.nest.pack_sequence_as(value, tf.clip_by_global_norm(tf.nest.flatten(value), norm)[0])


def _squares(value: Any) -> tf.Tensor:
    return 2 * tf.add_n([tf.zeros([]), *map(tf.nn.l2_loss, tf.nest.flatten(value))])
