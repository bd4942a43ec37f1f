"""A site's side of a pass: it runs its own clients, and hands their uploads to its gate."""

import collections
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import cachetools
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime import registry
from tff_algos.runtime.backend import Threads, build_graph
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.gate import Gate, Refusal
from tff_algos.runtime.backends.sites.pooling import ClientResult
from tff_algos.runtime.backends.sites.screens import Screen
from tff_algos.runtime.backends.sites.summing import Message
from tff_algos.runtime.backends.sites.terms import SiteTerms
from tff_algos.runtime.backends.sites.uploads import Undeclared, Uploads, as_arrays
from tff_algos.runtime.contexts import ClientHandle, ClientStore, client_work
from tff_algos.runtime.engine import interpreter, passes, values
from tff_algos.runtime.engine.placed import Placed, Reduction, Selection
from tff_algos.runtime.engine.tensors import Value

_CACHED_COMPUTATIONS = 32


class SiteStore(ClientStore, Protocol):
    """A site's clients. The coordinator names a party, which stands for one or more of them."""

    def clients_in(self, handle: ClientHandle) -> list[ClientHandle]:
        """Returns what a party's handle means for each of its clients, as `load` takes it."""

    def people(self, handle: ClientHandle) -> np.ndarray:
        """Returns a number for the person of each row that a client's handle names."""

    def keep(self, party: int, states: list[Value]) -> str:
        """Saves the new states of a party's clients, and returns a SHA-256 that names them."""


class _Compiled(NamedTuple):
    function: interpreter.Expression
    signature: tff.FunctionType
    screens: Mapping[str, Screen]


class _NeedsSelection(Exception):
    """A client can't go on until the coordinator sends values. It holds the node and the keys."""


def layout_of(signature: tff.FunctionType, nodes: list[Placed]) -> bytes:
    """Returns a digest of a call's graph, which differs if two sides built different ones."""
    indices = {node: index for index, node in enumerate(nodes)}
    edges = [[indices[source] for source in node.inputs] for node in nodes]
    return hashlib.sha256(f"{signature}{edges}".encode()).digest()[:8]


def handles_in(arguments: list[object]) -> dict[int, ClientHandle]:
    """Maps each cohort position in `arguments_for`'s result to its first handle."""
    cohorts = (argument for argument in reversed(arguments) if isinstance(argument, dict))
    return {
        position: member
        for cohort in cohorts
        for position, member in cohort.items()
        if isinstance(member, ClientHandle)
    }


class SiteWorker:
    """Runs the passes of one run at a site.

    Args:
        computations: The method's computations, as this site has built them.
        store: Loads the site's clients, and keeps their states.
        threads: Where the clients run.
        gate: Decides what leaves.
    """

    def __init__(
        self, computations: registry.Computations, store: SiteStore, threads: Threads, gate: Gate
    ) -> None:
        self._computations, self._store = computations, store
        self._threads, self._gate = threads, gate
        self._compiled: cachetools.LRUCache[bytes, Any] = cachetools.LRUCache(_CACHED_COMPUTATIONS)

    def run_pass(self, request: Message) -> Message:
        """Answers with what the gate lets out, or else with the keys that the clients select."""
        compiled = self._compile(request["computation"])
        party, arguments = self._for_each_client(request["arguments"])
        nodes = _graph(compiled, arguments, request)
        try:
            uploads = Uploads.of(passes.split_into_passes(nodes)[request["pass"]])
        except Undeclared as error:
            raise Refusal(f"the computation would send {error}") from None
        is_noisy = self._gate.admit(request["computation"], uploads.declarations)
        for step in uploads.steps:
            if isinstance(step, Selection):
                step.compute = _looking_up(nodes.index(step), request["selected"])

        handles = [*handles_in(arguments).values()]
        people = [*map(self._store.people, handles)]
        results = self._run_clients(uploads, len(handles))
        if keys := self._keys_to_ask_for(results, people):
            return {"keys": keys}
        leaving = uploads.leaving
        clients = [
            ClientResult(
                dict(zip(leaving, map(as_arrays, result), strict=False)),
                of_client,
                functools.partial(self._store.load, handle),
            )
            for result, of_client, handle in zip(results, people, handles, strict=True)
        ]
        asked = [[*part.values()] for part in request["arguments"] if isinstance(part, dict)]
        question = request["computation"], request["pass"], request["broadcast"], asked
        terms = SiteTerms(uploads, clients, compiled.screens, request["round"])
        answer = self._gate.answer(terms, question, is_noisy, request["expected"])
        answer["kept"] = [
            self._store.keep(party, [values.to_python(r[index], node.spec) for r in results])
            for index, node in enumerate(uploads.kept, len(leaving))
        ]
        return answer

    def _for_each_client(self, arguments: list[Any]) -> tuple[int, list[object]]:
        """Returns the party that is asked, and the arguments with each of its clients instead."""
        cohorts = [argument for argument in arguments if isinstance(argument, dict)]
        handles = [m for cohort in cohorts for m in cohort.values() if isinstance(m, ClientHandle)]
        shares = {(handle.client, handle.split) for handle in handles if handle.kind != "state"}
        parties, positions = {handle.client for handle in handles}, {*itertools.chain(*cohorts)}
        if not len(shares) == len(parties) == len(positions) == 1:
            raise Refusal("it answers for one share of its rows at a time")
        first, (position,) = handles[0], positions
        count = len(self._store.clients_in(first))

        def expanded(member: Any) -> dict[int, object]:
            is_handle = isinstance(member, ClientHandle)
            return dict(
                enumerate(self._store.clients_in(member) if is_handle else [member] * count)
            )

        return first.client, [
            expanded(a[position]) if isinstance(a, dict) else a for a in arguments
        ]

    def _run_clients(self, uploads: Uploads, count: int) -> list[Any]:
        """Returns each client's values: the uploads that leave, and then the states that stay."""
        wanted = [origin.inputs[0] for origin in uploads.leaving]
        wanted += [node.inputs[0] for node in uploads.kept]
        needed = set(passes.upstream(wanted))
        steps = [step for step in uploads.steps if step in needed]
        work = passes.Pass(steps, [*map(_as_it_is, wanted)], [], [])
        results: list[Any] = [None] * count

        def run_client(index: int) -> None:
            try:
                with client_work(self._store):
                    results[index] = work.run_client(index, {}, set())
            except _NeedsSelection as needs:
                results[index] = needs

        self._threads.for_each(count, run_client)
        return results

    def _keys_to_ask_for(
        self, results: list[Any], people: list[np.ndarray]
    ) -> dict[int, list[int] | None]:
        """Returns the keys that the clients lack, by the index of the node that selects."""
        wanted: dict[int, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
        for result, of_client in zip(results, people, strict=True):
            if isinstance(result, _NeedsSelection):
                index, keys = result.args
                for key in keys:
                    wanted[index][key].append(of_client)
        return {index: self._gate.keys_to_ask_for(by_key) for index, by_key in wanted.items()}

    def _compile(self, name: registry.Name) -> _Compiled:
        if (key := wire.encode(name)) not in self._compiled:
            computation = None
            with contextlib.suppress(registry.NoSuchName):
                computation = registry.build_named(name, self._computations)
            if not isinstance(computation, tff.Computation):
                raise Refusal("its fedweave has no such computation")
            function = interpreter.compile_tree(computation.to_building_block())
            screens = getattr(computation, "screens", {})
            self._compiled[key] = _Compiled(function, computation.type_signature, screens)
        return self._compiled[key]


def _graph(compiled: _Compiled, arguments: list[object], request: Message) -> list[Placed]:
    """Builds the graph of a computation, with the values that were broadcast."""
    nodes: list[Any] = build_graph(compiled.function, compiled.signature, arguments)
    if layout_of(compiled.signature, nodes) != request["layout"]:
        raise Refusal("its fedweave builds another computation than the coordinator's")
    for index, value in request["broadcast"].items():
        nodes[index].value = _as_tensors(value)
    return nodes


def _looking_up(index: int, selected: Mapping[int, Mapping[int, Value]]) -> Callable[..., Value]:
    """Returns what replaces a `federated_select`: it looks its keys up in what has been sent."""
    sent = {key: _as_tensors(value) for key, value in selected.get(index, {}).items()}

    def select(keys: tf.Tensor, *_: Value) -> Value:
        if not sent.keys() >= {*(wanted := keys.numpy().tolist())}:
            raise _NeedsSelection(index, wanted)
        return [sent[key] for key in wanted]

    return select


def _as_it_is(source: Placed) -> Reduction:
    """Makes `Pass.run_client` return the value itself."""
    return Reduction(lambda value: value, source, spec=None, merge=list.__add__, empty=list)


def _as_tensors(value: Value) -> Value:
    if isinstance(value, list | tuple):
        return type(value)(map(_as_tensors, value))
    return tf.constant(value)
