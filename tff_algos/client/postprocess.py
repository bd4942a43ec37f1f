"""Checks and clips a client's update before it is aggregated, for every method."""

from typing import Any, NamedTuple

import tensorflow as tf

from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientMetrics, LoggedMetrics, when


class CheckedUpdate(NamedTuple):
    value: Any  # zeros unless it is valid
    is_valid: tf.Tensor  # it arrived, and is finite
    report: ClientMetrics | LoggedMetrics

    def weight(self, wanted: tf.Tensor) -> tf.Tensor:
        return tf.where(self.is_valid, wanted, 0.0)


def postprocess_update(
    context: ClientContext, value: Any, report: ClientMetrics, kept: Any = ()
) -> CheckedUpdate:
    """Applies simulated faults to the float tensors `value`, zeroes them unless finite, and clips
    them.

    `kept` is the state that the client would keep for its next round. It must be finite too.
    """
    fault, clip = context.fault, context.training.aggregation.plain_clip
    if fault.update_scale is not None:
        value = tf.nest.map_structure(lambda tensor: fault.update_scale * tensor, value)
    # A sum of squares also catches numbers so large that clipping or weighing them would overflow.
    finite = tf.math.is_finite(report.loss_sum + _squares((value, kept)))
    arrived = tf.logical_not(fault.drops_out)
    is_valid = arrived & finite
    by_client = _own_row(context, value, report, arrived)
    value = tf.cond(is_valid, lambda: value, lambda: tf.nest.map_structure(tf.zeros_like, value))
    if clip:
        value = clipped(value, clip)
    void = report._replace(examples=tf.zeros([], tf.int64), loss_sum=tf.zeros([]))
    report = when(is_valid, report, void)._replace(
        empty_clients=report.empty_clients * tf.cast(is_valid, tf.int64),
        dropped_clients=tf.cast(fault.drops_out, tf.int64),
        stragglers=tf.cast(fault.straggles, tf.int64),
        rejected_updates=tf.cast(arrived & ~finite, tf.int64),
        bytes_up=report.bytes_up * tf.cast(arrived, tf.int64),
    )
    logged = report if by_client is None else LoggedMetrics._make([*report, by_client])
    return CheckedUpdate(value, is_valid, logged)


def _own_row(
    context: ClientContext, value: Any, report: ClientMetrics, arrived: tf.Tensor
) -> tf.Tensor | None:
    if not (clients := context.training.logged_clients):
        return None
    examples = tf.cast(report.examples, tf.float32)
    row = [
        1.0,
        examples,
        tf.math.divide_no_nan(report.loss_sum, examples),
        tf.sqrt(_squares(value)),
    ]
    place = tf.cast(context.client["id"], tf.int32)
    return tf.scatter_nd([[place]], [tf.where(arrived, row, 0.0)], [clients, len(row)])


def clipped(value: Any, norm: float) -> Any:
    """Scales `value` down to the global norm `norm`, if its own is larger."""
    return tf.nest.pack_sequence_as(value, tf.clip_by_global_norm(tf.nest.flatten(value), norm)[0])


def _squares(value: Any) -> tf.Tensor:
    return 2 * tf.add_n([tf.zeros([]), *map(tf.nn.l2_loss, tf.nest.flatten(value))])
