"""Turns a TensorFlow graph into a function that this process can call.

It works on the graph's protocol buffer, and calls TensorFlow's private API. `tf.import_graph_def`
and `prune` would make a Python object for each op, twice, which takes 15 times as long.
"""

import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from tff_algos.runtime.devices import gpus

Function = Callable[[list[tf.Tensor]], list[tf.Tensor]]


class Functions:
    """Makes functions of a graph's parts. They share its variables and tables with each other, and
    with no other graph. It changes `graph`."""

    def __init__(self, graph: GraphDef, feeds: Mapping[str, tf.TensorSpec]) -> None:
        _make_private(graph)
        self._nodes, self._feeds = {node.name: node for node in graph.node}, feeds
        self._library = {part.signature.name: part.signature for part in graph.library.function}
        self._context, self._added = context.context(), list[str]()
        weakref.finalize(self, _remove, self._added).atexit = False
        for function in graph.library.function:
            self._add(function)
        self._settings = _settings(is_optimised=bool(gpus()) or _trains(graph))

    def computing(self, fetches: Sequence[str]) -> Function:
        """Returns the function from the feeds to these tensors, with only the ops that they need.
        A call checks no argument, since that takes longer than most small graphs do."""
        name = self._add(self._definition(fetches))
        return lambda inputs: (
            execute.execute(name, len(fetches), inputs, self._settings, self._context) or []
        )

    def _add(self, function: FunctionDef) -> str:
        self._context.add_function_def(function)
        self._added.append(function.signature.name)
        return function.signature.name

    def _definition(self, fetches: Sequence[str]) -> FunctionDef:
        function, unique = FunctionDef(), uuid.uuid4().hex[:12]
        function.signature.name = f"graph_{unique}"
        arguments = {feed: f"input_{unique}_{n}" for n, feed in enumerate(self._feeds)}
        for number, (feed, spec) in enumerate(self._feeds.items()):
            function.signature.input_arg.add(name=arguments[feed], type=spec.dtype.as_datatype_enum)
            shapes = function.arg_attr[number].attr["_output_shapes"].list.shape
            shapes.append(spec.shape.as_proto())
        needed, waiting = set[str](), list[str]()

        def renamed(edge: str) -> str:
            """A graph calls a tensor `op:3`, and a function calls it `op:output:1`."""
            op, _, index = edge.removeprefix("^").partition(":")
            mark, index = "^" * edge.startswith("^"), index or "0"
            if argument := arguments.get(f"{op}:{index}"):
                return mark + argument
            if op not in needed:
                needed.add(op)
                waiting.append(op)
            return edge if mark else self._outputs(op)[int(index)][0]

        for number, fetch in enumerate(fetches):
            op, _, index = fetch.partition(":")
            name, dtype = f"output_{unique}_{number}", self._outputs(op)[int(index)][1]
            function.signature.output_arg.add(name=name, type=dtype)
            function.ret[name] = renamed(fetch)
        while waiting:
            function.node_def.append(self._nodes[waiting.pop()])
            inputs = function.node_def[-1].input
            inputs[:] = [*map(renamed, inputs)]
        return function

    def _outputs(self, op: str) -> list[tuple[str, int]]:
        """Lists an op's tensors, each with its name in a function and its type."""
        node = self._nodes[op]
        signature = self._library.get(node.op) or op_def_registry.get(node.op)
        return [
            (f"{op}:{output.name}:{index}", dtype)
            for output in signature.output_arg
            for index, dtype in enumerate(_types(output, node))
        ]


def _types(output: OpDef.ArgDef, node: NodeDef) -> Iterable[int]:
    if output.type_list_attr:
        return node.attr[output.type_list_attr].list.type
    dtype = node.attr[output.type_attr].type if output.type_attr else output.type
    return [dtype] * (node.attr[output.number_attr].i if output.number_attr else 1)


def _all_nodes(graph: GraphDef) -> list[NodeDef]:
    return [*graph.node, *(node for part in graph.library.function for node in part.node_def)]


def _trains(graph: GraphDef) -> bool:
    return any("gradient" in node.name for node in _all_nodes(graph))


def _settings(*, is_optimised: bool) -> tuple[object, ...]:
    """Returns the attributes of a call.

    On a CPU, Grappler makes a graph about a tenth faster, and its first call three times as slow.
    That pays only for training. The graph alone decides, so that every process gives the same bits.
    """
    usual = context.context().function_call_options.as_attrs()
    config = tf.compat.v1.ConfigProto.FromString(usual["config_proto"])
    rewrites = config.graph_options.rewrite_options
    if not is_optimised:
        rewrites.disable_meta_optimizer = True
    # In a large graph Grappler would add through a temporary variable, in any order, and under a
    # name that all threads share.
    rewrites.memory_optimization = rewrites.NO_MEM_OPT
    return "executor_type", usual["executor_type"], "config_proto", config.SerializeToString()


def _remove(names: list[str]) -> None:
    for name in reversed(names):
        context.remove_function(name)


def _make_private(graph: GraphDef) -> None:
    """Renames the graph's resources and functions, which TensorFlow looks up by name."""
    suffix = f"_{uuid.uuid4().hex[:12]}"
    library = graph.library
    functions = {function.signature.name for function in library.function}
    for node in _all_nodes(graph):
        if node.op in functions:
            node.op += suffix
        if "shared_name" in node.attr and node.op.startswith(("VarHandle", "HashTable", "Mutable")):
            shared = node.attr["shared_name"]
            shared.s = (shared.s or node.name.encode()) + suffix.encode()
        for attribute in node.attr.values():
            for reference in [attribute.func, *attribute.list.func]:
                if reference.name in functions:
                    reference.name += suffix
    for function in library.function:
        function.signature.name += suffix
