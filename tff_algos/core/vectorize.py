"""Vectorises a function of one client over many. It uses private parts of TensorFlow's `pfor`."""

import contextvars
import logging
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from keras_models.core.tensorflow_compat import vectorized_map
from tff_algos.core import philox

_Rule = Callable[[Any], Any]
_for_xla = contextvars.ContextVar("for_xla", default=False)
# `pfor` has no rule for this. Its result has one shape for all clients, so a loop is safe.
pfor.RegisterPFor("StatelessRandomNormalV2")(pfor._fallback_converter)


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


def compiled_map(function: Callable[[Any], Any], stacked: Any) -> Any:
    """Does what `vectorized_map` does, in a graph that XLA will compile.

    Convolutions and random draws then need no loop over the clients. Without XLA the loop is
    faster, and the CPU has no kernel for a grouped convolution's gradients. A draw gives the same
    numbers as without XLA if its seed comes from `stacked`.
    """
    token = _for_xla.set(True)
    try:
        return vectorized_map(function, stacked)
    finally:
        _for_xla.reset(token)


def _rule_for_xla(*ops: str) -> Callable[[_Rule], None]:
    """Registers a rule for `compiled_map`. Elsewhere these ops keep `pfor`'s own, or a loop."""

    def register(rule: _Rule) -> None:
        rules = pfor._pfor_converter_registry
        for name in ops:
            usual = rules.get(name, pfor._fallback_converter)
            rules[name] = lambda op, usual=usual: (rule if _for_xla.get() else usual)(op)

    return register


@_rule_for_xla("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
def _grouped_convolution(op: Any) -> Any:
    """Joins the clients' convolutions into one, with a group of channels for each client."""
    clients, arguments = op.pfor.loop_len_vector[0], []
    for index, operand in enumerate(op.inputs):
        if operand.t.dtype.is_integer:  # the result's shape
            arguments.append(
                (operand.t[0] if operand.is_stacked else operand.t) * [1, 1, 1, clients]
            )
        else:
            op.stack_inputs([index])
            moved = tf.transpose(op.stacked_input(index), [1, 2, 3, 0, 4])
            arguments.append(tf.reshape(moved, [*tf.unstack(tf.shape(moved)[:3]), -1]))
    types, settings = [op.outputs[0].dtype], op.op.node_def.attr
    (joined,) = pfor._create_op(op.op_type, arguments, types, settings).outputs
    apart = tf.reshape(joined, [*tf.unstack(tf.shape(joined)[:3]), clients, -1])
    return pfor.wrap(tf.transpose(apart, [3, 0, 1, 2, 4]), True)


@_rule_for_xla("StatelessRandomGetKeyCounter")
def _keys_and_counters(op: Any) -> Any:
    return [pfor.wrap(part, True) for part in philox.key_and_counter(op.stacked_input(0))]


@_rule_for_xla(*(f"StatelessRandomUniform{kind}V2" for kind in ("", "Int", "FullInt")))
def _uniform_draws(op: Any) -> Any:
    op.stack_inputs([1, 2])
    shape, dtype = tf.cast(op.unstacked_input(0), tf.int32), op.outputs[0].dtype
    count = tf.reduce_prod(shape) * (dtype.size // 4)
    words = philox.words(op.stacked_input(1), op.stacked_input(2), count)
    match op.op_type.removeprefix("StatelessRandomUniform"), dtype.name:
        case "V2", "float32":
            draws = philox.unit_floats(words)
        case "FullIntV2", "int64":
            draws = philox.long_integers(words)
        case "IntV2", "int32":
            least, end = op.unstacked_input(4), op.unstacked_input(5)
            draws = least + tf.cast(words % tf.cast(end - least, tf.uint64), tf.int32)
        case _:
            return pfor._fallback_converter(op)
    return pfor.wrap(tf.reshape(draws, tf.concat([op.pfor.loop_len_vector, shape], 0)), True)


@pfor.RegisterPFor("L2Loss")
def _stacked_l2_loss(op: Any) -> Any:
    """`pfor` would loop over the clients, which takes a third of a small round."""
    stack = op.stacked_input(0)
    return pfor.wrap(tf.reduce_sum(tf.square(stack), tf.range(1, tf.rank(stack))) / 2, True)
