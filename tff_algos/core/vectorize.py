"""Vectorises a function of one client over many. It uses private parts of TensorFlow's `pfor`."""

import logging
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

# `pfor` has no rule for these. Their results have one shape for all clients, so a loop is safe.
for _op in (
    "StatelessRandomGetKeyCounter",
    "StatelessRandomNormalV2",
    "StatelessRandomUniformFullIntV2",
    "StatelessRandomUniformIntV2",
    "StatelessRandomUniformV2",
):
    pfor.RegisterPFor(_op)(pfor._fallback_converter)


class CannotVectorize(Exception):
    """A function has an op whose result might differ in shape from client to client."""


def vectorize_any(function: Callable[[Any], Any], stacked: Any) -> Any:
    """Does what `tf.vectorized_map` does for any code, or else raises `CannotVectorize`.

    By default TensorFlow would loop over such an op, and fail only when the shapes do differ.
    """
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # it would print the whole graph as an error
    try:
        return tf.vectorized_map(function, stacked, fallback_to_while_loop=False)
    except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
        raise CannotVectorize(str(error)[-500:]) from error
    finally:
        logger.setLevel(level)


@pfor.RegisterPFor("L2Loss")
def _stacked_l2_loss(op: Any) -> Any:
    """`pfor` would loop over the clients, which takes a third of a small round."""
    stack = op.stacked_input(0)
    return pfor.wrap(tf.reduce_sum(tf.square(stack), tf.range(1, tf.rank(stack))) / 2, True)
