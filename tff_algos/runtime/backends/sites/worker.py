"""A site's side of a pass: it runs its own clients, and answers with what may leave."""

import hashlib
from collections.abc import Callable, Collection, Hashable
from typing import Any, Protocol

import cachetools
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.remote_graph import build_graph
from tff_algos.runtime.backends.sites import masking, naming, wire
from tff_algos.runtime.backends.sites.uploads import Uploads, outgoing
from tff_algos.runtime.clients import ClientHandle, ClientStore, client_work
from tff_algos.runtime.engine import interpreter, passes, tensors, values
from tff_algos.runtime.engine.placed import Placed, Reduction, Selection
from tff_algos.runtime.engine.tensors import Value

Message = dict[str, Any]
_CACHED_COMPUTATIONS = 32


class SiteStore(ClientStore, Protocol):
    withheld: Collection[str]  # the names of fields that never leave the site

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
    members = (pair for one in arguments if isinstance(one, dict) for pair in one.items())
    return {at: member.client for at, member in members if isinstance(member, ClientHandle)}


class SiteWorker:
    """Runs the passes of one run. `sites` counts the federation's, for a secure sum's threshold."""

    def __init__(
        self, site: str, sites: int, roots: naming.Roots, store: SiteStore, threads: Threads
    ) -> None:
        self._site, self._sites, self._store, self._threads = site, sites, store, threads
        self._builder = naming.Builder(roots, wire.encode)
        self._compiled: cachetools.LRUCache[Hashable, interpreter.Expression] = cachetools.LRUCache(
            _CACHED_COMPUTATIONS
        )
        self._carried: dict[tuple[str, int], dict[int, list[Value]]] = {}  # by call and pass
        self._masker: tuple[str, masking.Masker] | None = None

    def run_pass(self, request: Message) -> Message:
        """Answers with each client's upload, or else with the keys that its clients select."""
        signature, nodes = self._graph(request)
        work = passes.split_into_passes(nodes)[request["pass"]]
        uploads = Uploads.of(work, signature)
        if not uploads.sums_have_fixed_sizes:
            raise Refusal("it was asked for a value whose size depends on its rows")
        sources = [source for group in uploads for source in group]
        work = work._replace(reductions=[*map(_as_it_is, sources)])
        carried = dict(self._carried.get((request["call"], request["pass"]), {}))
        clients = clients_of(request["arguments"])
        positions = [at for at in clients if at in carried or not work.carried_in]
        keys = _serve_selections(work, nodes, request["selected"])
        found: dict[int, dict[Placed, Value]] = {}

        def run_client(index: int) -> None:
            with client_work(self._store):
                try:
                    own = work.run_client(positions[index], carried, set())
                except _NeedsSelection:
                    return
            found[positions[index]] = dict(zip(sources, own, strict=True))

        self._threads.for_each(len(positions), run_client)
        if keys:
            return {"keys": keys}
        self._carried = {(request["call"], request["pass"] + 1): carried}
        answer: Message = {"sent": {}, "kept": {}}
        for at, own in sorted(found.items()):
            sent = (*uploads.summed.items(), *uploads.gathered.items())
            answer["sent"][at] = [
                outgoing(own[source], spec, self._store.withheld) for source, spec in sent
            ]
            answer["kept"][at] = [
                self._store.keep(clients[at], values.to_python(own[source], spec))
                for source, spec in uploads.kept.items()
            ]
        if uploads.masked:
            answer["public_keys"] = self._hold(request["sum"], uploads, [*found.values()])
        return answer

    def secure_step(self, request: Message) -> object:
        """Takes one step of a secure sum. Returns None if the site has restarted since the pass."""
        if not self._masker or self._masker[0] != request["sum"]:
            return None
        masker = self._masker[1]
        steps: dict[str, Callable[[Any], object]]
        steps = {"deal": masker.deal, "mask": masker.mask, "reveal": masker.reveal}
        return steps[request["step"]](request["given"])

    def _hold(
        self, name: str, uploads: Uploads, clients: list[dict[Placed, Value]]
    ) -> masking.PublicKeys:
        """Adds up this site's clients for a secure sum, and keeps the result until it is masked."""
        total = np.zeros(uploads.masked_size, np.uint64)
        for own in clients:
            flat = tensors.flatten(tuple(own[source] for source in uploads.masked))
            total += np.concatenate([np.ravel(tensor).astype(np.uint64) for tensor in flat])
        self._masker = name, masking.Masker(self._site, masking.threshold_for(self._sites), total)
        return self._masker[1].public_keys

    def _graph(self, request: Message) -> tuple[tff.FunctionType, list[Placed]]:
        try:
            computation = self._builder.build(request["computation"])
        except naming.NoSuchName:
            computation = None
        if not isinstance(computation, tff.Computation):
            raise Refusal("its fedweave has no such computation")
        key, signature = wire.encode(request["computation"]), computation.type_signature
        if key not in self._compiled:
            self._compiled[key] = interpreter.compile_tree(computation.to_building_block())
        nodes: list[Any] = build_graph(self._compiled[key], signature, request["arguments"])
        if layout_of(signature, nodes) != request["layout"]:
            raise Refusal("its fedweave builds another computation than the coordinator's")
        for index, value in request["broadcast"].items():
            nodes[index].value = _as_tensors(value)
        return signature, nodes


def _serve_selections(
    work: passes.Pass, nodes: list[Placed], selected: dict[int, dict[tuple[int, ...], Value]]
) -> dict[int, list[tuple[int, ...]]]:
    """Makes each `federated_select` look its keys up in `selected`. Returns, by node, the keys
    that are not there, which it fills in as the clients run."""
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
