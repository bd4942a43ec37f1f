"""Builds queries: computations that ask the clients something, and change no model."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from tff_algos import runtime
from tff_algos.core.types import at_clients, at_server
from tff_algos.rounds.uploads import PerClient, Sum, Upload


def build_query(
    client_step: tff.Computation,
    uploads: Mapping[str, Upload],
    *,
    distribute: Callable[..., tff.Value] | None = None,
    server_spec: Any = None,
    block_step: Callable[[], tff.Computation] | None = None,
    group: Callable[..., list[list[int]]] | None = None,
) -> tff.Computation:
    """Builds the computation that broadcasts a value, runs a step at each client, and collects.

    Args:
        client_step: A TensorFlow computation. It takes the server's value and then one or more
            values of the client, and returns a dict with the same keys as `uploads`.
            If an upload has a `screen`, the dict may also have `usage`.
        uploads: Declares each of those results as `Sum`, `PerClient` or `Kept`.
        distribute: Replaces the broadcast. It is called with the query's arguments inside the
            federated computation, and returns the clients' first argument. It may call `select`.
        server_spec: The spec of the server's value, if there is a `distribute`.
        block_step: Builds the form of `client_step` that takes a `runtime.Block` of clients. It
            returns each `Sum` already summed, and all else with a row for each client.
        group: Forms the blocks for `block_step`, as `runtime.offer_blocks` describes.

    Returns:
        `(value@SERVER, {client}@CLIENTS, ... -> <name=total@SERVER or {result}@CLIENTS, ...>)`
    """
    screens = {n: upload.screen for n, upload in uploads.items() if getattr(upload, "screen", 0)}
    returned = dir(client_step.type_signature.result)
    require_declared([name for name in returned if not (screens and name == "usage")], uploads)

    def build(step: tff.Computation, screened: Collection[str] = ()) -> tff.Computation:
        received, *client_types = step.type_signature.parameter
        server = at_server(server_spec if distribute else received)

        # TFF takes no *args, so all arguments come as one structure.
        @tff.federated_computation(tff.StructType([server, *map(at_clients, client_types)]))
        def query(arguments: Any) -> dict[str, tff.Value]:
            value, *clients = arguments
            sent = distribute(value, *clients) if distribute else tff.federated_broadcast(value)
            results = tff.federated_map(step, (sent, *clients))
            collected = {}
            for name, upload in uploads.items():
                if name in screened:
                    usage = (
                        results.usage
                        if "usage" in returned
                        else tff.federated_value((), tff.CLIENTS)
                    )
                    pair = tff.federated_zip((getattr(results, name), usage))
                    collected[name] = upload.declare(name, pair, is_screened=True)[0]
                else:
                    collected[name] = upload.declare(name, getattr(results, name))
                if isinstance(upload, Sum):
                    collected[name] = tff.federated_sum(collected[name])
            return collected

        return query

    query = build(client_step, screens)
    query.screens = screens  # a site builds the query itself, and finds them here
    if block_step and group:
        runtime.offer_blocks(query, lambda: build(block_step()), group)
    return query


def select(keys: tff.Value, count: int, offered: tff.Value, pick: tff.Computation) -> tff.Value:
    """Sends each client `pick(offered, key)` for each of its keys, as a sequence.

    Call it inside a federated computation. The keys are from 0 to `count - 1`. The server sees
    them, so they are declared as an upload.
    """
    last_key = tff.federated_value(np.int32(count - 1), tff.SERVER)
    return tff.federated_select(PerClient().declare("keys", keys), last_key, offered, pick)


def require_declared(returned: Iterable[str], uploads: Mapping[str, Upload]) -> None:
    """Raises `InputError` unless a client's step has returned exactly the declared uploads."""
    if classes := [name for name, upload in uploads.items() if not isinstance(upload, Upload)]:
        raise InputError(f"Declare the upload {classes[0]!r} as Mean(), Sum() or PerClient().")
    if sorted(returned) != sorted(uploads):
        raise InputError(
            f"The client's step returns the uploads {sorted(returned)}, but the declared ones are "
            f"{sorted(uploads)}. Declare each value that it returns, under the same name."
        )
