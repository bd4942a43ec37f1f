"""Federated computations that ask each client one thing."""

from collections.abc import Sequence
from typing import Any

import tensorflow_federated as tff

from tff_algos.runtime import ClientHandle


def sum_over_clients(spec: Any, clients: Sequence[ClientHandle]) -> Any:
    """Sums the values that the clients load, which have the structure `spec`."""
    at_clients = tff.FederatedType(tff.types.tensorflow_to_type(spec), tff.CLIENTS)
    return tff.federated_computation(lambda own: tff.federated_sum(own), at_clients)(list(clients))


def ask_each_client(spec: Any, clients: Sequence[ClientHandle]) -> list[Any]:
    """Returns the value that each client loads, which has the structure `spec`."""
    answer = tff.tensorflow.computation(lambda _, own: own, (), spec)
    return map_clients(answer, (), clients)


def map_clients(
    function: tff.Computation, shared: Any, clients: Sequence[ClientHandle]
) -> list[Any]:
    """Runs `function(shared, value)` at each client. The server sees every client's own result."""
    return build_query(function)(shared, list(clients))


def build_query(function: tff.Computation) -> tff.Computation:
    """`(shared@SERVER, {value}@CLIENTS -> {function(shared, value)}@CLIENTS)`"""
    shared_type, client_type = function.type_signature.parameter

    @tff.federated_computation(
        tff.FederatedType(shared_type, tff.SERVER), tff.FederatedType(client_type, tff.CLIENTS)
    )
    def query(shared: Any, values: Any) -> Any:
        return tff.federated_map(function, (tff.federated_broadcast(shared), values))

    return query
