"""Runs a part of a graph as one XLA program, so that a GPU need not launch each op on its own.

XLA compiles a program anew for each shape of its arguments, and of the tensors that it refers to.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from keras_models.core.tensorflow_compat import ops_in, xla_ops
from tff_algos.core.vectorize import compiled_map

Traced: TypeAlias = tf.types.experimental.ConcreteFunction
_log = logging.getLogger("fedweave")


def trace(function: Callable[..., Any], *specs: Any) -> Traced:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def program(traced: Traced) -> Traced:
    """Returns `traced` as an XLA program, or as it is if XLA lacks one of its ops."""
    if lacking := ops_in(traced.graph) - xla_ops() - {"Placeholder"}:
        _say_once(min(lacking))
        return traced
    # Traced later, under a strategy, its ops would get a device. Grappler would then fuse them into
    # ops that XLA lacks.
    compiled = tf.function(lambda *given: traced(*given), jit_compile=True, autograph=False)
    return compiled.get_concrete_function(*traced.structured_input_signature[0])


def map_in_program(function: Callable[[Any], Any], stacked: Any) -> Any:
    """Calls `function` on each row of `stacked`, side by side in one program."""
    return program(trace(lambda rows: compiled_map(function, rows), stacked))(stacked)


def padded_width(clients: tf.Tensor) -> tf.Tensor:
    """Rounds a number of clients up to 1, 2, 4, 6, … 16, 20, … 32, 40, …, so that blocks of any
    size need few programs, and large ones hold at most a fifth of padding."""
    powers = 2 ** tf.range(1, 28)
    unit = tf.minimum(tf.reduce_min(tf.where(8 * powers >= clients, powers, 2**28)), clients)
    return (clients + unit - 1) // unit * unit


@functools.cache
def _say_once(op: str) -> None:
    _log.warning("The training step is not compiled, because XLA has no kernel for %s.", op)
