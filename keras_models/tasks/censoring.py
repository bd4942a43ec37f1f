"""Statistics of right-censored times. They sort the rows, and never list all pairs of them."""

from __future__ import annotations

from keras_models.base.lazy import np, tf


class FollowUp:
    """Some rows' `times`, and their `events`: 1 for an event and 0 for censoring, in float64.

    At equal times, an event comes before a censoring.
    """

    def __init__(self, times: tf.Tensor, events: tf.Tensor) -> None:
        self._times, self._events, self._sorted = times, events, tf.sort(times)
        self._size = tf.cast(tf.size(times), tf.float64)
        self._turns = 2 * _below(self._sorted, times) + 1 - events  # whole numbers, in time's order
        self._events_in_turn = tf.gather(events, tf.argsort(self._turns))

    def pairs(self, risks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Counts Harrell's concordant and comparable pairs. Equal risks count half.

        A lower rank agrees with a higher one up to some bit, at which it has a 0. So for each bit,
        the rows are sorted by their rank up to that bit, and then by their turn.
        """
        ranks, span = _below(tf.sort(risks), risks), 2 * self._size
        bits = tf.cast(tf.math.log(span + 2) / np.log(2), tf.int32)
        beginnings = tf.floor(ranks / 2 ** tf.cast(tf.range(bits), tf.float64)[:, None])
        keys = tf.sort(beginnings * span + self._turns)

        def later_rows(keys: tf.Tensor, beginning: tf.Tensor) -> tf.Tensor:
            start = beginning * span
            return _below(keys, start + span) - _below(keys, start + self._turns + 1)

        lower = tf.reduce_sum(beginnings % 2 * later_rows(keys, beginnings - 1), axis=0)
        equal = later_rows(keys[:1], beginnings[:1])[0]
        later = self._size - _below(tf.sort(self._turns), self._turns + 1)
        return tf.reduce_sum(self._events * (lower + equal / 2)), tf.reduce_sum(
            self._events * later
        )

    def reach(self, times: np.ndarray) -> tf.Tensor:
        """Returns 1 for each of the `times` after which somebody is still followed, and else 0."""
        return tf.cast(tf.reduce_max(self._times) > np.float64(times), tf.float64)

    def survival(self, times: np.ndarray) -> tf.Tensor:
        """Returns the Kaplan-Meier estimate at these times."""
        return self._product_limit(self._events_in_turn, np.float64(times))

    def integrated_brier(self, curves: tf.Tensor, times: np.ndarray) -> tf.Tensor:
        """Averages the Brier score of `curves`, [rows, times], over the evenly spaced `times` that
        the follow-up reaches (Graf et al. 1999). It is NaN if those are fewer than two."""
        censorings, ends = 1 - self._events_in_turn, np.float64(times)
        at_event, at_end = (self._product_limit(censorings, when) for when in (self._times, ends))
        errors = tf.where(
            self._times[:, None] > ends,
            tf.math.divide_no_nan(tf.square(1 - curves), at_end),
            tf.square(curves) * tf.math.divide_no_nan(self._events, at_event)[:, None],
        )
        scores, is_inside = tf.reduce_sum(errors, axis=0) / self._size, self.reach(times)[1:]
        return tf.reduce_sum((scores[1:] + scores[:-1]) / 2 * is_inside) / tf.reduce_sum(is_inside)

    def _product_limit(self, endings: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
        at_risk = self._size - tf.cast(tf.range(tf.size(endings)), tf.float64)
        shares = tf.math.cumprod(tf.pad(1 - endings / at_risk, [(1, 0)], constant_values=1))
        return tf.gather(shares, tf.searchsorted(self._sorted, times, "right"))


def _below(in_order: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Counts the entries along the last axis of `in_order` that are below each of the `values`."""
    found = tf.raw_ops.LowerBound(
        sorted_inputs=in_order if in_order.shape.rank > 1 else in_order[None],
        values=values if values.shape.rank > 1 else values[None],
    )
    return tf.cast(tf.reshape(found, tf.shape(values)), tf.float64)


def kaplan_meier(targets: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Does what `FollowUp.survival` does, for a report, which does not load TensorFlow. It is NaN
    where nobody is followed any longer."""
    times, events = targets.T
    order = np.lexsort([-events, times])
    shares = np.cumprod(np.r_[1, 1 - events[order] / np.arange(len(order), 0, -1)])
    return np.where(at < times.max(), shares[np.searchsorted(times[order], at, "right")], np.nan)
