"""Lets another process build the same graph of placed values as the one that made a call.

A node's index in that graph then names it on both sides, and no closure has to be sent.
"""

from collections.abc import Iterable, Sequence

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.contexts import CallOptions
from tff_algos.runtime.engine import interpreter, passes, tensors, values
from tff_algos.runtime.engine.placed import Placed, Single


def arguments_for(positions: Sequence[int], value: tensors.Value, spec: tff.Type) -> list[object]:
    """Returns an entry for each leaf of `spec`. Of placed values, only these clients' are kept."""
    if isinstance(spec, tff.StructType):
        pairs = zip(values.fields(value, spec), spec, strict=True)
        return [leaf for pair in pairs for leaf in arguments_for(positions, *pair)]
    if values.is_per_client(spec):
        return [{position: _picklable(value[position]) for position in positions}]
    return [None if isinstance(spec, tff.FederatedType) else _picklable(value)]


def _picklable(value: object) -> object:
    return list(value.as_numpy_iterator()) if isinstance(value, tf.data.Dataset) else value


def build_graph(
    function: interpreter.Expression, signature: tff.FunctionType, arguments: Iterable[object]
) -> list[Placed]:
    """Returns the nodes of a call, inputs first. `arguments` are what `arguments_for` gave."""
    remaining = iter(arguments)

    def argument(spec: tff.Type) -> tensors.Value:
        value = next(remaining)
        if values.is_per_client(spec):
            return values.per_client(value, spec)
        if isinstance(spec, tff.FederatedType):
            return Single(lambda: None)  # what clients need of it comes in the broadcast
        return values.from_python(value, spec, set())

    result = function({})(tensors.build(signature.parameter, argument))
    gathered = values.gather(result, signature.result, CallOptions().sink)
    return passes.upstream(values.placed_in(gathered))
