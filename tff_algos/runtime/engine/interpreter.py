"""Turns a computation into Python closures once, with its TensorFlow graphs as eager functions."""

import hashlib
import threading
import uuid
import weakref
from collections.abc import Callable
from operator import attrgetter

import cachetools
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import computation_pb2

from tff_algos.runtime.engine import intrinsics, tensors, type_shortcuts
from tff_algos.runtime.engine.functions import Function, Functions
from tff_algos.runtime.engine.tensors import Value

type_shortcuts.install()
_loaded: weakref.WeakValueDictionary[bytes, "Graph"] = weakref.WeakValueDictionary()
# The next run of a comparison needs the same graphs. The limit is on their serialised bytes.
_recent: cachetools.LRUCache[bytes, "Graph"] = cachetools.LRUCache(8_000_000, attrgetter("size"))
_importing = threading.Lock()
Scope = dict[str, Value]
Expression = Callable[[Scope], Value]
_blocks = tff.framework


def _load_graph(block: tff.framework.CompiledComputation) -> "Graph":
    """Returns one shared object for equal graphs, in whichever computations they occur."""
    key = hashlib.sha256(block.proto.SerializeToString(deterministic=True)).digest()
    with _importing:
        graph = _loaded.get(key) or Graph(block.proto.tensorflow, block.type_signature)
        _loaded[key] = graph
        if graph.size <= _recent.maxsize:
            _recent[key] = graph
    return graph


class Graph:
    """Calls a graph on the runtime's values. The graph is imported at the first call.

    All threads share a graph that has no variable or table. Otherwise each thread imports a copy.
    """

    def __init__(self, proto: computation_pb2.TensorFlow, signature: tff.FunctionType) -> None:
        self._proto, self.size = proto, proto.ByteSize()
        self._parameter = signature.parameter
        # As tuples, which are walked faster than a type.
        self._result = tensors.build(signature.result)
        self._input_types = tensors.leaves(signature.parameter)
        self._output_types = tensors.leaves(signature.result)
        ends = (*self._input_types, *self._output_types)
        self._has_sequences = any(isinstance(leaf, tff.SequenceType) for leaf in ends)
        self._copies: dict[int, list[Function]] = {}

    def __call__(self, argument: Value) -> Value:
        inputs = [] if self._parameter is None else tensors.flatten(argument)
        if self._has_sequences:
            inputs = [*map(tensors.to_tensor, inputs, self._input_types)]
        inputs = tensors.on_own_device(inputs)
        # The initialiser runs on every call, or one client's variables would leak into the next.
        for function in self._functions():
            outputs = function(inputs)
        if self._has_sequences:
            outputs = [*map(tensors.from_tensor, outputs, self._output_types)]
        return tensors.pack(self._result, iter(outputs))

    def _functions(self) -> list[Function]:
        owner = threading.get_ident() if self._proto.initialize_op else 0
        if owner not in self._copies:
            with _importing:
                if owner not in self._copies:
                    self._copies[owner] = self._import()
        return self._copies[owner]

    def _import(self) -> list[Function]:
        proto = self._proto
        graph_def = tf.compat.v1.GraphDef()
        proto.graph_def.Unpack(graph_def)
        if (chosen := _chosen_inputs(graph_def, proto)) is not None:
            return [lambda inputs: [inputs[index] for index in chosen]]
        specs = map(tensors.spec_of, self._input_types)
        feeds = dict(zip(_tensor_names(proto.parameter), specs, strict=True))
        for node in graph_def.node:
            if f"{node.name}:0" == proto.session_token_tensor_name:
                node.CopyFrom(_constant_node(node.name, uuid.uuid4().hex))
        parts = [_tensor_names(proto.result)]
        if proto.initialize_op:
            graph_def.node.append(_constant_node("ready", True, f"^{proto.initialize_op}"))
            parts.insert(0, ["ready:0"])
        return [*map(Functions(graph_def, feeds).computing, parts)]


def _constant_node(name: str, value: object, *after: str) -> tf.compat.v1.NodeDef:
    node, tensor = (
        tf.compat.v1.NodeDef(name=name, op="Const", input=after),
        tf.make_tensor_proto(value),
    )
    node.attr["dtype"].type = tensor.dtype
    node.attr["value"].tensor.CopyFrom(tensor)
    return node


def _chosen_inputs(
    graph_def: tf.compat.v1.GraphDef, proto: computation_pb2.TensorFlow
) -> list[int] | None:
    """Returns which input each output is, if the graph only passes inputs on."""
    if not proto.HasField("parameter") or proto.initialize_op:
        return None
    indices = {name: index for index, name in enumerate(_tensor_names(proto.parameter))}
    for node in graph_def.node:  # a node comes after its inputs
        if node.op == "Identity" and len(node.input) == 1 and f"{node.input[0]}:0" in indices:
            indices[f"{node.name}:0"] = indices[f"{node.input[0]}:0"]
    outputs = _tensor_names(proto.result)
    return [indices[name] for name in outputs] if indices.keys() >= set(outputs) else None


def _tensor_names(binding: computation_pb2.TensorFlow.Binding) -> list[str]:
    if binding.HasField("tensor"):
        return [binding.tensor.tensor_name]
    if binding.HasField("sequence"):
        return [binding.sequence.variant_tensor_name]
    return [name for element in binding.struct.element for name in _tensor_names(element)]


def compile_tree(tree: tff.framework.ComputationBuildingBlock) -> Expression:
    """Returns a function that evaluates `tree` in a scope of named values.

    An `UnsupportedComputationError` is raised here, before any client has run.
    """
    match tree:
        case _blocks.Reference(name=name):
            return lambda scope: scope[name]
        case _blocks.Selection():
            source, index = compile_tree(tree.source), tree.as_index()
            return lambda scope: source(scope)[index]
        case _blocks.Struct():
            elements = [compile_tree(element) for element in tree]
            return lambda scope: tuple(element(scope) for element in elements)
        case _blocks.Call():
            function = compile_tree(tree.function)
            argument = _constant(None) if tree.argument is None else compile_tree(tree.argument)
            return lambda scope: function(scope)(argument(scope))
        case _blocks.Lambda(parameter_name=parameter):
            body = compile_tree(tree.result)
            return lambda scope: lambda value: body({**scope, parameter: value})
        case _blocks.Block():
            return _block(tree)
        case _blocks.Literal():
            return _constant(tf.constant(tree.value, tensors.dtype_of(tree.type_signature)))
        case _blocks.Intrinsic():
            return _constant(intrinsics.implement(tree.uri, tree.type_signature))
        case _blocks.CompiledComputation() if tree.proto.HasField("tensorflow"):
            return _constant(_load_graph(tree))
    raise intrinsics.UnsupportedComputationError(f"the non-TensorFlow block {tree}")


def _constant(value: Value) -> Expression:
    return lambda _: value


def _block(tree: tff.framework.Block) -> Expression:
    bindings = [(name, compile_tree(value)) for name, value in tree.locals]
    result = compile_tree(tree.result)

    def evaluate(scope: Scope) -> Value:
        for name, value in bindings:
            scope = {**scope, name: value(scope)}  # a copy: closures keep the scope that they saw
        return result(scope)

    return evaluate
