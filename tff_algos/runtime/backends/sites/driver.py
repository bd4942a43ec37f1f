"""The coordinator's side of a pass: it asks the sites, checks their answers, and aggregates."""

import functools
import logging
import secrets
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from tff_algos.runtime import registry
from tff_algos.runtime.backend import Backend, Call, Threads, arguments_for
from tff_algos.runtime.backends.sites import masking
from tff_algos.runtime.backends.sites.uploads import Undeclared, Uploads
from tff_algos.runtime.backends.sites.worker import ClientValues, Message, clients_of, layout_of
from tff_algos.runtime.contexts import ClientHandle, ClusterError, KeptAtSite
from tff_algos.runtime.engine import tensors
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Placed, Selection, Single
from tff_algos.runtime.engine.tensors import Value

Ask = Callable[[str, Message], Any]  # sends one site a kind of request, and returns its answer
T = TypeVar("T")
_MAX_SELECTIONS = 8  # one after another, in a pass
# What reading an answer may raise, if it is not what was asked for.
_MALFORMED = AttributeError, LookupError, OverflowError, TypeError, ValueError
_log = logging.getLogger("fedweave")


class Sites(Protocol):
    """A federation's sites, however they are reached."""

    names: list[str]
    minimum: int  # how many must answer

    def gather(self, tasks: Mapping[str, Callable[[Ask], T]]) -> dict[str, T]:
        """Runs each site's task, all at once. Returns the results that came in time."""


class _Answer(NamedTuple):
    clients: dict[int, ClientValues]  # the values that passed the checks, by position
    public_keys: masking.PublicKeys | None


class SitesBackend(Backend):
    """Runs clients at their sites. Pass it to `serving` as the store.

    A call whose clients are values, and not handles, still runs in this process.

    Args:
        sites: How the sites are reached.
        site_of: The site of each client.
        computations: The method's computations, which the sites build from the run's options.
        clip: The norm above which an update is rejected.
    """

    def __init__(
        self,
        sites: Sites,
        site_of: Mapping[int, str],
        computations: registry.Computations,
        clip: float | None,
    ) -> None:
        self._sites, self._site_of, self._clip = sites, site_of, clip
        self._computations = computations
        self._names: dict[int, tuple[registry.Name, bytes]] = {}
        self._warned: set[tuple[str, str]] = set()
        self.rejected_answers = 0

    def load(self, handle: ClientHandle) -> object:
        raise RuntimeError(f"{handle} can be loaded only at its site.")

    def run_pass(self, call: Call, work: Pass) -> tuple[Totals, set[int]]:
        signature, everyone = call.computation.type_signature, range(call.cohort_size)
        clients = clients_of(arguments_for(everyone, call.argument, signature.parameter))
        if not clients:
            return Threads(1).run_pass(call, work)
        try:
            uploads = Uploads.of(work)
        except Undeclared as error:
            raise ClusterError(f"Sites can't run a computation that would send {error}.") from None
        # All sites take part in a secure sum, so that it hides which of them were sampled too.
        positions: dict[str, list[int]] = {site: [] for site in self._sites.names if uploads.masked}
        for position in clients.keys() - call.missing:
            positions.setdefault(self._site_of[clients[position]], []).append(position)
        answers, sums = self._ask_all(call, uploads, self._request(call, work), positions)
        terms = {}
        for site, answer in answers.items():
            while answer.clients:  # so that no update is held beside its terms
                position, values = answer.clients.popitem()
                try:
                    terms[position] = [
                        None if node.secure else node.compute(values[node.inputs[0]])
                        for node in work.reductions
                    ]
                except tf.errors.InvalidArgumentError:  # it asserts what types can't express
                    self._reject(site, "the aggregator refuses it, as it does an unknown expert")
        tree = MergeTree(call.cohort_size, work.merge)
        for position in everyone:
            tree.add(position, work.deliver(terms.get(position, work.nothing()), position))
        totals = zip(work.reductions, tree.root, strict=True)
        missing = set(everyone) - terms.keys()
        return [sums[node.inputs[0]] if node.secure else total for node, total in totals], missing

    def _ask_all(
        self, call: Call, uploads: Uploads, request: Message, positions: Mapping[str, list[int]]
    ) -> tuple[dict[str, _Answer], dict[Placed, Value]]:
        """Returns the sites' answers and the secure sums. A sum that fails is started again."""
        while True:
            asked = {**request, "sum": secrets.token_hex(8)} if uploads.masked else request
            ask_site = functools.partial(self._ask_site, call, uploads, asked)
            answers = self._sites.gather(
                {site: functools.partial(ask_site, site, positions[site]) for site in positions}
            )
            if not uploads.masked:
                return answers, {}
            if summed := self._secure_sum(asked["sum"], answers, uploads):
                sums, included = summed
                return {site: answers[site] for site in included}, sums

    def _request(self, call: Call, work: Pass) -> Message:
        """Returns what every site is told of a pass."""
        if (key := id(call.computation)) not in self._names:
            try:
                name = registry.name_of(call.computation, self._computations)
            except registry.NoSuchName:
                raise ClusterError(
                    "Sites can't run this computation, because it has no name. List it in the "
                    "method's `computations`, or mark its builder as `runtime.registered`."
                ) from None
            self._names[key] = name, layout_of(call.computation.type_signature, call.nodes)
            weakref.finalize(call.computation, self._names.pop, key, None)
        # Of a selection, sites get only the keys' inputs: the whole value stays here.
        inputs = {
            source
            for node in (*work.steps, *work.reductions)
            for source in (node.inputs[:1] if isinstance(node, Selection) else node.inputs)
        }
        return {
            "computation": self._names[key][0],
            "layout": self._names[key][1],
            "call": call.carried.setdefault("name", secrets.token_hex(8)),
            "pass": work.reductions[0].depth,
            "broadcast": call.values_of(inputs),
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
        """Asks one site for its clients' uploads, serves its selections, and checks its answer."""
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
            sent = {p: answer["sent"][p] for p in positions if p in answer["sent"]}
            kept = [upload.source for upload in uploads.kept]
            clients: dict[int, ClientValues] = {
                position: dict(zip(kept, map(_receipt, answer["kept"][position]), strict=True))
                for position in sent
            }
            keys = masking.checked_keys(answer["public_keys"]) if uploads.masked else None
        except _MALFORMED:
            self._reject(site, "it is malformed")
            return _Answer({}, None)
        for position, values in sent.items():
            if fault := uploads.fault_of(values, self._clip):
                self._reject(site, fault)
                del clients[position]
                keys = None  # its part of a secure sum can't be taken out
                continue
            for upload, arrays in zip(uploads.sent, values, strict=True):
                value = tensors.pack(tensors.build(upload.spec), map(tf.constant, arrays))
                clients[position][upload.source] = value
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

        def step(kind: str, by_site: Mapping[str, object]) -> dict[str, Any]:
            def take(content: object, ask: Ask) -> object:
                return ask("secure_sum", {"sum": name, "step": kind, "given": content})

            tasks = {site: functools.partial(take, by_site[site]) for site in by_site}
            replies = self._sites.gather(tasks)
            return {site: reply for site, reply in replies.items() if reply is not None}

        threshold = masking.threshold_for(len(self._sites.names))
        needed = max(threshold, self._sites.minimum)
        keys = {site: answer.public_keys for site, answer in answers.items() if answer.public_keys}
        if len(keys) < min(needed, len(answers)):
            raise ClusterError("Too few sites gave valid answers for a secure sum.")
        try:
            if len(dealt := step("deal", dict.fromkeys(keys, keys))) < needed:
                return None
            masked = step("mask", {to: {site: dealt[site][to] for site in dealt} for to in dealt})
            if len(masked) < needed:
                return None
            if len(revealed := step("reveal", dict.fromkeys(masked, tuple(masked)))) < threshold:
                return None
            wanted = np.uint64, (uploads.masked_size,)
            if any((vector.dtype, vector.shape) != wanted for vector in masked.values()):
                raise ValueError
            total = masking.unmask(keys, dealt, masked, revealed)
        except _MALFORMED:
            raise ClusterError("A site sent a malformed part of a secure sum.") from None
        return _unflatten(total, uploads), masked.keys()


def _select(node: Placed, wanted: list[tuple[int, ...]]) -> dict[tuple[int, ...], Value]:
    are_integers = all(type(key) is int for keys in wanted for key in keys)
    if not (isinstance(node, Selection) and are_integers):
        raise TypeError
    offered = [source.value for source in node.inputs[1:] if isinstance(source, Single)]
    return {keys: node.compute(tf.constant(np.array(keys, np.int32)), *offered) for keys in wanted}


def _receipt(digest: str) -> KeptAtSite:
    if len(bytes.fromhex(digest)) != 32:
        raise ValueError
    return KeptAtSite(digest)


def _unflatten(total: np.ndarray, uploads: Uploads) -> dict[Placed, Value]:
    sums: dict[Placed, Value] = {upload.source: [] for upload in uploads.masked}
    for upload in uploads.masked:
        for leaf in tensors.leaves(upload.spec):
            part, total = np.split(total, [int(np.prod(leaf.shape))])
            sums[upload.source].append(part.astype(leaf.dtype).reshape(leaf.shape))
    return sums
