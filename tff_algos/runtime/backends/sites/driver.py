"""The coordinator's side of a pass: it asks the sites, checks their answers, and aggregates."""

import functools
import logging
import secrets
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from tff_algos.runtime.backend import Backend, Call, Threads
from tff_algos.runtime.backends.remote_graph import arguments_for
from tff_algos.runtime.backends.sites import masking, naming
from tff_algos.runtime.backends.sites.uploads import Uploads, fault_of
from tff_algos.runtime.backends.sites.worker import Message, clients_of, layout_of
from tff_algos.runtime.clients import ClientHandle, KeptAtSite
from tff_algos.runtime.contexts import ClusterError
from tff_algos.runtime.engine import tensors
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Gathering, Placed, Selection, Single
from tff_algos.runtime.engine.tensors import Value

Ask = Callable[[str, Message], Any]  # sends one site a kind of request, and returns its answer
T = TypeVar("T")
_MAX_SELECTIONS = 8  # one after another, in a pass
_log = logging.getLogger("fedweave")


class Sites(Protocol):
    """A federation's sites, however they are reached."""

    names: list[str]
    minimum: int  # how many must answer

    def gather(self, tasks: Mapping[str, Callable[[Ask], T]]) -> dict[str, T]:
        """Runs each site's task, all at once. Returns the results that came in time."""


class _Answer(NamedTuple):
    clients: dict[int, dict[Placed, Value]]  # the values that passed the checks, by position
    public_keys: masking.PublicKeys | None


class SitesBackend(Backend):
    """Pass it to `serving` as the store. A call that has no handle still runs in this process.

    Args:
        site_of: The site of each client.
        roots: What the sites build from the run's options. Its computations are those that train.
        clip: The norm above which an update is rejected.
    """

    def __init__(
        self, sites: Sites, site_of: Mapping[int, str], roots: naming.Roots, clip: float | None
    ) -> None:
        self._sites, self._site_of, self._roots, self._clip = sites, site_of, roots, clip
        self._names: dict[int, tuple[naming.Name, bytes]] = {}
        self._warned: set[tuple[str, str]] = set()
        self.rejected_answers = 0

    def load(self, handle: ClientHandle) -> object:
        raise RuntimeError(f"{handle} can be loaded only at its site.")

    def run_pass(self, call: Call, work: Pass) -> tuple[Totals, set[int]]:
        signature, everyone = call.computation.type_signature, range(call.cohort_size)
        clients = clients_of(arguments_for(everyone, call.argument, signature.parameter))
        if not clients:
            return Threads(1).run_pass(call, work)
        uploads = Uploads.of(work, signature)
        # All sites take part in a secure sum, so that it hides which of them were sampled too.
        positions: dict[str, list[int]] = {site: [] for site in self._sites.names if uploads.masked}
        for at in clients.keys() - call.missing:
            positions.setdefault(self._site_of[clients[at]], []).append(at)
        request = self._request(call, work)
        while True:
            asked = {**request, "sum": secrets.token_hex(8)} if uploads.masked else request
            ask_site = functools.partial(self._ask_site, call, uploads, asked)
            answers = self._sites.gather(
                {site: functools.partial(ask_site, site, own) for site, own in positions.items()}
            )
            sums: dict[Placed, Value] = {}
            if not uploads.masked:
                break
            if summed := self._secure_sum(asked["sum"], answers, uploads):
                sums, answers = summed[0], {site: answers[site] for site in summed[1]}
                break
        found = {}
        for site, answer in answers.items():
            while answer.clients:  # so that no update is held beside its terms
                at, own = answer.clients.popitem()
                try:
                    found[at] = _terms(work, own)
                except tf.errors.InvalidArgumentError:  # it asserts what types can't express
                    self._reject(site, "the aggregator refuses it, as it does an unknown expert")
        totals = _aggregate(call, work, found)
        totals = [
            sums[node.inputs[0]] if node.secure else total
            for node, total in zip(work.reductions, totals, strict=True)
        ]
        return totals, set(everyone) - found.keys()

    def _request(self, call: Call, work: Pass) -> Message:
        if (key := id(call.computation)) not in self._names:
            try:
                name = naming.name_of(call.computation, self._roots)
            except naming.NoSuchName:
                raise ClusterError(
                    "Sites can't run this: it needs a computation that they can't build from their "
                    "own code. docs/extending.md says how a method makes one available."
                ) from None
            self._names[key] = name, layout_of(call.computation.type_signature, call.nodes)
            weakref.finalize(call.computation, self._names.pop, key, None)
        # Of a selection, sites get only the keys' inputs: the whole value stays here.
        steps = (s.inputs[:1] if isinstance(s, Selection) else s.inputs for s in work.steps)
        inputs = {
            source for own in (*steps, *(n.inputs for n in work.reductions)) for source in own
        }
        return {
            "computation": self._names[key][0],
            "layout": self._names[key][1],
            "call": call.carried.setdefault("name", secrets.token_hex(8)),
            "pass": work.reductions[0].depth,
            "broadcast": {
                index: node.value
                for index, node in enumerate(call.nodes)
                if node in inputs and isinstance(node, Single)
            },
        }

    def _ask_site(
        self,
        call: Call,
        uploads: Uploads,
        request: Message,
        site: str,
        positions: list[int],
        ask: Ask,
    ) -> _Answer:
        parameter = call.computation.type_signature.parameter
        selected: dict[int, dict[tuple[int, ...], Value]] = {}
        arguments = arguments_for(positions, call.argument, parameter)
        request = {**request, "arguments": arguments, "selected": selected}
        try:
            for _ in range(_MAX_SELECTIONS):
                if "keys" not in (answer := ask("pass", request)):
                    break
                for index, wanted in answer["keys"].items():
                    selected.setdefault(index, {}).update(_select(call.nodes[index], wanted))
            sent = {at: answer["sent"][at] for at in positions if at in answer["sent"]}
            kept = {at: [*map(_receipt, answer["kept"][at])] for at in sent}
            clients = {at: dict(zip(uploads.kept, own, strict=True)) for at, own in kept.items()}
            keys = masking.checked_keys(answer["public_keys"]) if uploads.masked else None
        except (AttributeError, LookupError, TypeError, ValueError):
            self._reject(site, "it is malformed")
            return _Answer({}, None)
        specs = [*uploads.summed.items(), *uploads.gathered.items()]
        trains = "root" in request["computation"]
        for at, own in sent.items():
            if fault := fault_of(own, uploads, trains=trains, clip=self._clip):
                self._reject(site, fault)
                del clients[at]
                keys = None  # its part of a secure sum can't be taken out
                continue
            for (node, spec), flat in zip(specs, own, strict=True):
                clients[at][node] = tensors.pack(tensors.build(spec), map(tf.constant, flat))
        return _Answer(clients, keys)

    def _reject(self, site: str, fault: str) -> None:
        self.rejected_answers += 1
        if (site, fault) not in self._warned:
            self._warned.add((site, fault))
            _log.warning("An answer of the site %s is left out, since %s.", site, fault)

    def _secure_sum(
        self, name: str, answers: Mapping[str, _Answer], uploads: Uploads
    ) -> tuple[dict[Placed, Value], Collection[str]] | None:
        """Returns the sums and the sites in them, or None if so many left that it failed."""

        def step(kind: str, given: Mapping[str, object]) -> dict[str, Any]:
            def take(own: object, ask: Ask) -> object:
                return ask("secure_sum", {"sum": name, "step": kind, "given": own})

            found = self._sites.gather(
                {s: functools.partial(take, own) for s, own in given.items()}
            )
            return {site: own for site, own in found.items() if own is not None}

        threshold = masking.threshold_for(len(self._sites.names))
        needed = max(threshold, self._sites.minimum)
        keys = {site: own.public_keys for site, own in answers.items() if own.public_keys}
        if len(keys) < min(needed, len(answers)):
            raise ClusterError("Too few sites gave valid answers for a secure sum.")
        try:
            if len(dealt := step("deal", dict.fromkeys(keys, keys))) < needed:
                return None
            masked = step("mask", {to: {s: own[to] for s, own in dealt.items()} for to in dealt})
            if len(masked) < needed:
                return None
            if len(revealed := step("reveal", dict.fromkeys(masked, tuple(masked)))) < threshold:
                return None
            wanted = np.uint64, (uploads.masked_size,)
            if any((own.dtype, own.shape) != wanted for own in masked.values()):
                raise ValueError
            total = masking.unmask(keys, dealt, masked, revealed)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise ClusterError("A site sent a malformed part of a secure sum.") from None
        return _unflatten(total, uploads), masked.keys()


def _select(node: Placed, wanted: list[tuple[int, ...]]) -> dict[tuple[int, ...], Value]:
    if not isinstance(node, Selection):
        raise TypeError
    _, *held = node.inputs
    given = [one.value for one in held if isinstance(one, Single)]
    return {keys: node.compute(tf.constant(keys, tf.int32), *given) for keys in wanted}


def _receipt(digest: str) -> KeptAtSite:
    if len(bytes.fromhex(digest)) != 32:
        raise ValueError
    return KeptAtSite(digest)


def _unflatten(total: np.ndarray, uploads: Uploads) -> dict[Placed, Value]:
    sums: dict[Placed, Value] = {source: [] for source in uploads.masked}
    for source, spec in uploads.masked.items():
        for leaf in tensors.leaves(spec):
            own, total = np.split(total, [int(np.prod(leaf.shape))])
            sums[source].append(own.astype(leaf.dtype).reshape(leaf.shape))
    return sums


def _terms(work: Pass, own: dict[Placed, Value]) -> dict[Placed, Value]:
    """Returns one client's term of each reduction. A gathered value is not delivered yet."""
    values = {node: own[node.inputs[0]] for node in work.reductions if not node.secure}
    return {
        node: value if isinstance(node, Gathering) else node.compute(value)
        for node, value in values.items()
    }


def _aggregate(call: Call, work: Pass, found: dict[int, dict[Placed, Value]]) -> Totals:
    """Merges along the cohort's tree, as every back end does. Secure sums are left as None."""

    def term(node: Any, at: int) -> Value:
        value = found.get(at, {}).get(node)
        if not isinstance(node, Gathering):
            return value
        if isinstance(value, KeptAtSite):
            return [call.options.sink(at, value)]
        return [None if value is None else node.deliver(at, value)]

    tree = MergeTree(call.cohort_size, work.merge)
    for at in range(call.cohort_size):
        tree.add(at, [term(node, at) for node in work.reductions])
    return tree.root
