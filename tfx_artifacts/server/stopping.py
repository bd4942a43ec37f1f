"""Stops a running call of the model when nobody waits for its answer any more.

TensorFlow can cancel only all calls of a session at once. So, as a graph is loaded, each of its
loops gets a check in its condition. That check runs in the thread that made the call.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_models.core.tensorflow_compat import python_op

T = TypeVar("T")
_LOOPS = ("While", "StatelessWhile")
_CHECK = "unless_abandoned"
_thread = threading.local()


def run_until(is_abandoned: Callable[[], bool], call: Callable[[], T]) -> T:
    """Makes the call. Once it is abandoned, the next step of a loop with a check raises."""
    _thread.is_abandoned = is_abandoned
    try:
        return call()
    finally:
        del _thread.is_abandoned


def add_checks(graph: Any) -> None:
    """Adds the check to each loop of a `GraphDef`, where it costs a call of Python a step."""
    with tf.Graph().as_default():
        check = python_op(_unless_abandoned, tf.bool)(tf.constant(True)).op.node_def
    functions = graph.library.function
    nodes = (node for function in functions for node in function.node_def)
    conditions = {node.attr["cond"].func.name for node in nodes if node.op in _LOOPS}
    for function in functions:
        if function.signature.name in conditions:
            ((output, goes_on),) = function.ret.items()
            function.node_def.add(name=_CHECK, op=check.op, input=[goes_on], attr=check.attr)
            function.ret[output] = f"{_CHECK}:output:0"


def _unless_abandoned(goes_on: np.ndarray) -> np.ndarray:
    if hasattr(_thread, "is_abandoned") and _thread.is_abandoned():
        raise InterruptedError("Nobody waits for this answer.")
    return goes_on
