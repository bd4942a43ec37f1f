"""Holds the models' calls of TensorFlow's private API. Check them at each new version."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python.convert_phase import ConverterError as ConverterError
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import script_ops
from tensorflow.python.ops.parallel_for.pfor import PFor, _PforInput, wrap

if not tf.__version__.startswith("2.22."):
    raise ImportError(f"fedweave needs TensorFlow 2.22, but {tf.__version__} is installed.")


def repair_eager_mode() -> None:
    """Repairs TensorFlow after a first import inside absl's `app.run`. There it makes its context
    before it turns eager, so `tf.init_scope` can't leave a function and Keras builds TF1 graphs."""
    switches = context.context().context_switches
    if context.executing_eagerly() and not switches.stack:
        switches.push(
            is_building_function=False, enter_context_fn=context.eager_mode, device_stack=None
        )


def allow_eager_constants() -> None:
    """Lets a TFF graph read an eager tensor, as a `tf.function` can. Keras keeps one for the 0.5
    in `0.5 * x`, and users' layers keep their own."""
    convert = EagerTensor.__tf_tensor__

    def as_constant(
        tensor: tf.Tensor, dtype: tf.DType | None = None, name: str | None = None
    ) -> tf.Tensor:
        if tf.executing_eagerly() or tf.inside_function() or tensor.dtype == tf.resource:
            return convert(tensor, dtype, name)
        return tf.constant(tensor.numpy(), tensor.dtype, name=name or "Const")

    EagerTensor.__tf_tensor__ = as_constant


def has_device_scope() -> bool:
    """Says whether this thread is inside a `with tf.device` block."""
    return bool(context.context().device_name)


def memory_limits(kind: str) -> list[int]:
    """Returns the bytes that TensorFlow may allocate on each device of this kind."""
    devices = device_lib.list_local_devices(context.context().config)
    return [device.memory_limit for device in devices if device.device_type == kind]


def numpy_view(tensor: tf.Tensor) -> np.ndarray:
    """Returns an eager tensor's values without copying them."""
    return tensor._numpy()


def cpu_tensor(array: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    """Does what `tf.constant` does in a tenth of its time, by leaving the tensor on the CPU."""
    context.ensure_initialized()
    return EagerTensor(array, None, dtype.as_datatype_enum)


def eager_shape(value: Any) -> tuple[int, ...] | None:
    """Returns an eager tensor's shape faster than `.shape` does, or None for any other value."""
    return value._shape_tuple() if type(value) is EagerTensor else None


def with_captures(
    function: tf.types.experimental.ConcreteFunction, captures: list[tf.Tensor], *arguments: Any
) -> Any:
    """Calls `function` with `captures` in place of the tensors that it refers to."""
    return function._call_flat(tf.nest.flatten(arguments), captures)


def ops_in(graph: tf.Graph) -> set[str]:
    """Names the kinds of op in a graph, and in the functions that it calls."""
    called = (node for f in graph._functions.values() for node in f.cached_definition.node_def)
    return {op.type for op in graph.get_operations()} | {node.op for node in called}


@functools.cache
def xla_ops() -> set[str]:
    """Names the kinds of op that XLA can compile."""
    with tf.init_scope(), context.eager_mode():  # XLA registers its kernels when it first compiles
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros([]))
    return {k.op for k in kernels.get_all_registered_kernels().kernel if "_JIT" in k.device_type}


def python_op(function: Callable[..., Any], dtype: tf.DType) -> Callable[..., tf.Tensor]:
    """Does what `tf.numpy_function` does, but the graph names `function` and not a number. So it
    runs in any process that has made this call, such as a worker of Ray."""
    token = f"{function.__module__}.{function.__name__}"
    script_ops._py_funcs._funcs[token] = function
    return lambda *inputs: tf.raw_ops.PyFunc(input=inputs, token=token, Tout=[dtype])[0]


def vectorized_map(function: Callable[[Any], Any], stacked: Any) -> Any:
    """Does what `tf.vectorized_map` does in a graph, with half the ops and no copy of `stacked`.

    TensorFlow's version gathers every input anew, and adds ops that align the ranks of every
    elementwise op's inputs, even when it knows them.
    """
    _PforInput.expanddim_inputs_for_broadcast = _align_ranks
    graph, stacks = tf.compat.v1.get_default_graph(), tf.nest.flatten(stacked)
    count, before = tf.shape(stacks[0])[0], set(graph.get_operations())
    index, rows = tf.compat.v1.placeholder_with_default(0, []), [tensor[0] for tensor in stacks]
    result = function(tf.nest.pack_sequence_as(stacked, rows))
    result = tf.nest.map_structure(tf.identity, result)  # some may belong to an outer graph
    converter = PFor(index, count, set(graph.get_operations()) - before, True)
    for row, stack in zip(rows, stacks, strict=True):
        converter._add_conversion(row, wrap(stack, True))

    def converted(tensor: tf.Tensor) -> tf.Tensor:
        stack = converter.convert(tensor)
        stack.set_shape(tf.TensorShape([None]).concatenate(tensor.shape))
        return stack

    return tf.nest.map_structure(converted, result)


def _align_ranks(op: Any, in_graph: Any = _PforInput.expanddim_inputs_for_broadcast) -> None:
    if any(operand.t.shape.rank is None for operand in op.inputs):
        in_graph(op)
        return
    rank = max(
        (operand.t.shape.rank + (not operand.is_stacked) for operand in op.inputs), default=0
    )
    for index, operand in enumerate(op.inputs):
        while operand.is_stacked and op.inputs[index].t.shape.rank < rank:
            op.inputs[index] = wrap(tf.expand_dims(op.inputs[index].t, 1), True)
