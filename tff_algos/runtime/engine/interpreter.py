"""Turns a computation's tree into nested Python closures, once."""

from collections.abc import Callable

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.engine import graphs, intrinsics, tensors
from tff_algos.runtime.engine.tensors import Value

Scope = dict[str, Value]
Expression = Callable[[Scope], Value]
_blocks = tff.framework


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
            return _constant(graphs.load(tree))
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
