"""Simulated faults of clients. They derive from the seed, so a resumed run meets the same ones."""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core.random import derive_seed
from tff_algos.options.rounds import FaultOptions

_FAULTS = -20  # folded into the run's seed, to give faults a stream of their own
_GOLDEN = 0.6180339887498949
_DEFAULT_SCALE = 10.0


class SimulatedFault(NamedTuple):
    """What goes wrong for one client in one round."""

    drops_out: Any = False
    straggles: Any = False
    work_fraction: tf.Tensor | None = None  # the share of each epoch that it completes
    update_scale: tf.Tensor | None = None  # what its update is multiplied by, if not 1


def draw_fault(
    options: FaultOptions, seed: int, round_number: Any, client: tf.Tensor
) -> SimulatedFault:
    """Draws what goes wrong for the client with this id in this round."""
    fault = SimulatedFault()
    if options.client_dropout or options.stragglers:
        draws = tf.random.stateless_uniform([3], derive_seed(seed, _FAULTS, round_number, client))
        drops_out = draws[0] < (options.client_dropout or 0.0)
        straggles = ~drops_out & (draws[1] < (options.stragglers or 0.0))
        fault = SimulatedFault(
            drops_out, straggles, tf.where(drops_out, 0.0, tf.where(straggles, draws[2], 1))
        )
    if options.corrupt_clients:
        scale = _DEFAULT_SCALE if options.corrupt_scale is None else options.corrupt_scale
        corrupt = _place(seed, client) < options.corrupt_clients
        fault = fault._replace(update_scale=tf.where(corrupt, -scale, 1.0))
    return fault


def _place(seed: int, client: tf.Tensor) -> tf.Tensor:
    """Maps a client id to a number in [0, 1) that is the same in every round. Steps of the golden
    ratio spread consecutive ids evenly, so about the requested share of clients is corrupt."""
    start = tf.random.stateless_uniform([], derive_seed(seed, _FAULTS), dtype=tf.float64)
    number = client % 2**32  # the bits above tell an ensemble's runs apart
    return (start + _GOLDEN * tf.cast(number, tf.float64)) % 1
