"""A site's side of a pass: it runs its own clients, and answers with what may leave."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, Protocol

import cachetools
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime import registry
from tff_algos.runtime.backend import Threads, build_graph
from tff_algos.runtime.backends.sites import masking, wire
from tff_algos.runtime.backends.sites.uploads import Undeclared, Uploads
from tff_algos.runtime.contexts import ClientHandle, ClientStore, client_work
from tff_algos.runtime.engine import interpreter, passes, values
from tff_algos.runtime.engine.placed import Placed, Reduction, Selection
from tff_algos.runtime.engine.tensors import Value

Message = dict[str, Any]
ClientValues = dict[Placed, Value]  # one client's, by the node that computes each
_CACHED_COMPUTATIONS = 32


class SiteStore(ClientStore, Protocol):
    def keep(self, client: int, state: Value) -> str:
        """Saves a client's new state, and returns its SHA-256."""


class Refusal(Exception):
    """The site will not do what was asked. The reason is sent, so it must not hold any cell."""


class _NeedsSelection(Exception):
    """A client has computed its keys, and can't go on until the coordinator sends their values."""


def layout_of(signature: tff.FunctionType, nodes: list[Placed]) -> bytes:
    """Returns a digest of a call's graph, which differs if two sides built different ones."""
    indices = {node: index for index, node in enumerate(nodes)}
    edges = [[indices[source] for source in node.inputs] for node in nodes]
    return hashlib.sha256(f"{signature}{edges}".encode()).digest()[:8]


def clients_of(arguments: list[object]) -> dict[int, int]:
    """Maps each cohort position in `arguments_for`'s result to the client that its handles name."""
    cohorts = (argument for argument in arguments if isinstance(argument, dict))
    return {
        position: member.client
        for cohort in cohorts
        for position, member in cohort.items()
        if isinstance(member, ClientHandle)
    }


class SiteWorker:
    """Runs the passes of one run at a site.

    Args:
        site: The site's name.
        sites: How many sites the federation has, which decides a secure sum's threshold.
        computations: The method's computations, as this site has built them.
        store: Loads the site's clients, and keeps their states.
        threads: Where the clients run.
    """

    def __init__(
        self,
        site: str,
        sites: int,
        computations: registry.Computations,
        store: SiteStore,
        threads: Threads,
    ) -> None:
        self._site, self._sites, self._store, self._threads = site, sites, store, threads
        self._computations = computations
        self._compiled: cachetools.LRUCache[bytes, Any] = cachetools.LRUCache(_CACHED_COMPUTATIONS)
        self._carried: dict[tuple[str, int], dict[int, list[Value]]] = {}  # by call and pass
        self._masker: tuple[str, masking.Masker] | None = None

    def run_pass(self, request: Message) -> Message:
        """Answers with each client's upload, or else with the keys that its clients select."""
        nodes = self._graph(request)
        work = passes.split_into_passes(nodes)[request["pass"]]
        try:
            uploads = Uploads.of(work)
        except Undeclared as error:
            raise Refusal(f"the computation would send {error}") from None
        sources = [upload.source for group in uploads for upload in group]
        work = work._replace(reductions=[*map(_as_it_is, sources)])
        carried = dict(self._carried.get((request["call"], request["pass"]), {}))
        clients = clients_of(request["arguments"])
        positions = [position for position in clients if position in carried or not work.carried_in]
        keys = _serve_selections(work, nodes, request["selected"])
        results: dict[int, ClientValues] = {}

        def run_client(index: int) -> None:
            with client_work(self._store), contextlib.suppress(_NeedsSelection):
                computed = work.run_client(positions[index], carried, set())
                results[positions[index]] = dict(zip(sources, computed, strict=True))

        self._threads.for_each(len(positions), run_client)
        if keys:
            return {"keys": keys}
        self._carried = {(request["call"], request["pass"] + 1): carried}
        answer: Message = {"sent": {}, "kept": {}}
        for position, result in sorted(results.items()):
            states = (values.to_python(result[kept.source], kept.spec) for kept in uploads.kept)
            answer["sent"][position] = [sent.arrays(result[sent.source]) for sent in uploads.sent]
            answer["kept"][position] = [self._store.keep(clients[position], s) for s in states]
        if uploads.masked:
            answer["public_keys"] = self._hold(request["sum"], uploads, [*results.values()])
        return answer

    def secure_step(self, request: Message) -> object:
        """Takes one step of a secure sum. Returns None if the site has restarted since the pass."""
        if not self._masker or self._masker[0] != request["sum"]:
            return None
        masker = self._masker[1]
        steps: dict[str, Callable[[Any], object]]
        steps = {"deal": masker.deal, "mask": masker.mask, "reveal": masker.reveal}
        return steps[request["step"]](request["given"])

    def _hold(self, name: str, uploads: Uploads, clients: list[ClientValues]) -> masking.PublicKeys:
        """Adds up this site's clients for a secure sum, and keeps the result until it is masked."""
        total = np.zeros(uploads.masked_size, np.uint64)
        for result in clients:
            arrays = (a for upload in uploads.masked for a in upload.arrays(result[upload.source]))
            total += np.concatenate([np.ravel(array).astype(np.uint64) for array in arrays])
        self._masker = name, masking.Masker(self._site, masking.threshold_for(self._sites), total)
        return self._masker[1].public_keys

    def _graph(self, request: Message) -> list[Placed]:
        """Builds the graph of the named computation, with the values that were broadcast."""
        if (key := wire.encode(request["computation"])) not in self._compiled:
            self._compiled[key] = self._compile(request["computation"])
        function, signature = self._compiled[key]
        nodes: list[Any] = build_graph(function, signature, request["arguments"])
        if layout_of(signature, nodes) != request["layout"]:
            raise Refusal("its fedweave builds another computation than the coordinator's")
        for index, value in request["broadcast"].items():
            nodes[index].value = _as_tensors(value)
        return nodes

    def _compile(self, name: registry.Name) -> tuple[interpreter.Expression, tff.FunctionType]:
        with contextlib.suppress(registry.NoSuchName):
            computation = registry.build_named(name, self._computations)
            if isinstance(computation, tff.Computation):
                tree = computation.to_building_block()
                return interpreter.compile_tree(tree), computation.type_signature
        raise Refusal("its fedweave has no such computation")


def _serve_selections(
    work: passes.Pass, nodes: list[Placed], selected: dict[int, dict[tuple[int, ...], Value]]
) -> dict[int, list[tuple[int, ...]]]:
    """Makes each `federated_select` look its keys up in `selected`.

    It returns a dict that fills up as the clients run: for each node, the keys that were not there.
    """
    lacking: dict[int, list[tuple[int, ...]]] = {}

    def look_up(index: int) -> Callable[..., Value]:
        def select(keys: tf.Tensor, *_: Value) -> Value:
            if (wanted := tuple(keys.numpy().tolist())) not in selected.get(index, {}):
                lacking.setdefault(index, []).append(wanted)
                raise _NeedsSelection
            return _as_tensors(selected[index][wanted])

        return select

    for step in work.steps:
        if isinstance(step, Selection):
            step.compute = look_up(nodes.index(step))
    return lacking


def _as_it_is(source: Placed) -> Reduction:
    """Makes `Pass.run_client` return the value itself. The coordinator does the arithmetic."""
    return Reduction(lambda value: value, source, spec=None, merge=list.__add__, empty=list)


def _as_tensors(value: Value) -> Value:
    if isinstance(value, list | tuple):
        return type(value)(map(_as_tensors, value))
    return tf.constant(value)
