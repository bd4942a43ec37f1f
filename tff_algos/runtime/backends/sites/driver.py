"""The coordinator's side of a pass: it asks the sites, checks their answers, and aggregates."""

import collections
import functools
import logging
import weakref
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tff_algos.runtime import registry
from tff_algos.runtime.backend import Backend, Call, Threads, arguments_for
from tff_algos.runtime.backends.sites import pooling
from tff_algos.runtime.backends.sites.hiding import WHOLE, Claims, Kind, Part, describe_withheld
from tff_algos.runtime.backends.sites.masking import checked_key
from tff_algos.runtime.backends.sites.summing import (
    MALFORMED,
    Ask,
    Message,
    Offer,
    Sites,
    Summed,
    masked_sum,
    read_claims,
    until_whole,
)
from tff_algos.runtime.backends.sites.uploads import (
    Arrays,
    Undeclared,
    Uploads,
    as_arrays,
    as_value,
    computed_from,
    zeros,
)
from tff_algos.runtime.backends.sites.worker import handles_in, layout_of
from tff_algos.runtime.contexts import ClientHandle, ClusterError, KeptAtSite
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Gathering, Placed, Reduction, Selection, Single
from tff_algos.runtime.engine.tensors import Value

_MAX_SELECTIONS = 8  # one after another, in a pass
_MAX_KEYS = 2**16
_log = logging.getLogger("fedweave")


class _Answer(NamedTuple):
    claims: Claims
    terms: dict[Reduction, Value]  # of the values that were seen
    kept: dict[Reduction, KeptAtSite]
    offer: Offer | None
    early: object  # its masked terms, if its offer was as expected


class SitesBackend(Backend):
    """Runs clients at their sites. Pass it to `serving` as the store.

    A call whose clients are values, and not handles, still runs in this process.

    Args:
        sites: How the sites are reached.
        site_of: The site of each client.
        computations: The method's computations, which the sites build from the run's options.
        clip: The norm above which an update is rejected, if it is seen.
        needs_every_update: Whether to stop if a site withholds an update.

    Attributes:
        round_number: The round that is being trained. Part of a site's noise follows it.
        rejected_answers: How many answers have failed the checks.
        withheld: How often each site has withheld an update, scores or statistics.
    """

    def __init__(
        self,
        sites: Sites,
        site_of: Mapping[int, str],
        computations: registry.Computations,
        clip: float | None,
        needs_every_update: bool = False,
    ) -> None:
        self._sites, self._site_of, self._clip = sites, site_of, clip
        self._computations, self._needs_every_update = computations, needs_every_update
        self._names: dict[int, tuple[registry.Name, bytes]] = {}
        self._warned: set[str] = set()
        self._last_offers: dict[tuple[int, int], dict[str, Offer]] = {}  # by computation and pass
        self._next_keys: dict[str, bytes] = {}
        self.round_number = self.rejected_answers = 0
        self.withheld: collections.Counter[tuple[str, Kind]] = collections.Counter()

    def load(self, handle: ClientHandle) -> object:
        raise RuntimeError(f"{handle} can be loaded only at its site.")

    def run_pass(self, call: Call, work: Pass) -> tuple[Totals, set[int]]:
        signature, everyone = call.computation.type_signature, range(call.cohort_size)
        handles = handles_in(arguments_for(everyone, call.argument, signature.parameter))
        if not handles:
            return Threads(1).run_pass(call, work)
        try:
            uploads = Uploads.of(work)
        except Undeclared as error:
            raise ClusterError(f"Sites can't run a computation that would send {error}.") from None
        asked = sorted(handles.keys() - call.missing)
        positions = {self._site_of[handles[position].client]: position for position in asked}
        if len(positions) < len(asked):
            raise ClusterError("A site can be in a cohort only once. Sample without replacement.")
        request = self._request(call, work, uploads)
        answers, summed = until_whole(lambda: self._ask_all(call, uploads, request, positions))

        by_position = {
            positions[site]: _terms(uploads, answers[site])
            for site in self._taking_part(uploads, answers, summed)
        }
        tree = MergeTree(call.cohort_size, work.merge)
        for position in everyone:
            terms, nothing = by_position.get(position, {}), work.nothing()
            row = [terms.get(*pair) for pair in zip(work.reductions, nothing, strict=True)]
            tree.add(position, work.deliver(row, position))
        sums = _totals(uploads, summed)
        totals = [sums.get(*pair) for pair in zip(work.reductions, tree.root, strict=True)]
        return totals, set(everyone) - by_position.keys()

    def _request(self, call: Call, work: Pass, uploads: Uploads) -> Message:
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
            for node in (*uploads.steps, *work.reductions)
            for source in (node.inputs[:1] if isinstance(node, Selection) else node.inputs)
        }
        return {
            "computation": self._names[key][0],
            "layout": self._names[key][1],
            "round": self.round_number,
            "pass": work.reductions[0].depth,
            "broadcast": call.values_of(inputs),
        }

    def _ask_all(
        self, call: Call, uploads: Uploads, request: Message, positions: Mapping[str, int]
    ) -> tuple[dict[str, _Answer], Summed] | None:
        """Returns the answers of the sites that stayed to the end, and their masked sums."""
        name = id(call.computation), request["pass"]
        expected = self._expected_offers(self._last_offers.get(name, {}), positions)
        request = {**request, "expected": {site: offer.plain() for site, offer in expected.items()}}
        ask_site = functools.partial(self._ask_site, call, uploads, request)
        tasks = {site: functools.partial(ask_site, site, positions[site]) for site in positions}
        answers = {site: answer for site, answer in self._sites.gather(tasks).items() if answer}
        offers = {site: answer.offer for site, answer in answers.items() if answer.offer}
        self._last_offers[name] = offers
        early = {site: answer.early for site, answer in answers.items() if answer.early}
        early = early if early.keys() == offers.keys() == expected.keys() else {}
        summed = masked_sum(self._sites, offers, functools.partial(_like, uploads), early)
        if not summed:
            return None
        gone = offers.keys() - summed.offers.keys()
        return {site: answer for site, answer in answers.items() if site not in gone}, summed

    def _expected_offers(self, last: dict[str, Offer], asked: Collection[str]) -> dict[str, Offer]:
        """Expects that the same sites repeat their last offers, with the keys they announced."""
        if last.keys() != {*asked}:
            return {}
        return {site: offer._replace(key=self._next_keys[site]) for site, offer in last.items()}

    def _ask_site(
        self, call: Call, uploads: Uploads, request: Message, site: str, position: int, ask: Ask
    ) -> _Answer | None:
        """Asks one site for its uploads, serves its selections, and checks its answer."""
        parameter = call.computation.type_signature.parameter
        selected: dict[int, dict[int, Value]] = {}
        arguments = arguments_for([position], call.argument, parameter)
        request = {**request, "arguments": arguments, "selected": selected}
        try:
            for _ in range(_MAX_SELECTIONS):
                if "keys" not in (answer := ask("pass", request)):
                    break
                for index, wanted in answer["keys"].items():
                    selected.setdefault(index, {}).update(_select(call.nodes[index], wanted))
            claims, sent = read_claims(answer["claims"]), answer.get("sent")
            kept = dict(zip(uploads.kept, map(_receipt, answer["kept"]), strict=True))
            offer = Offer.read(answer["offer"]) if uploads.masked or uploads.by_key else None
            if WHOLE not in claims or (offer and offer.claims != claims):
                raise ValueError
            if offer:
                self._next_keys[site] = checked_key(answer["next_key"])
            fault = None if sent is None else uploads.fault_of(sent, self._clip)
            if not fault:
                terms = _seen_terms(uploads, sent) if sent else {}
                return _Answer(claims, terms, kept, offer, answer.get("early"))
        except MALFORMED:
            fault = "it is malformed"
        except tf.errors.InvalidArgumentError:  # an aggregator asserts what types can't express
            fault = "it names an unknown expert, or the aggregator refuses it otherwise"
        self.rejected_answers += 1
        self._warn(f"An answer of the site {site} is left out, since {fault}.")
        return None

    def _taking_part(
        self, uploads: Uploads, answers: Mapping[str, _Answer], summed: Summed
    ) -> list[str]:
        """Returns the sites of which something has arrived, and says what the others withhold."""
        present, reasons, kind = [], [], uploads.kind
        for site, answer in answers.items():
            if answer.offer:
                withheld = [p for p in answer.claims if site not in summed.groups.get(p, ())]
            else:
                withheld = [p for p, claim in answer.claims.items() if claim.need and uploads.seen]
            for part in [WHOLE] if WHOLE in withheld else withheld:
                why = describe_withheld(kind, part, answer.claims[part].need)
                reasons.append(f"The site {site} {why}.")
            is_zero = kind == Kind.UPDATE and not answer.claims[WHOLE].people
            if is_zero:
                self._warn(f"The site {site} has sent an update of zeros. Its output may say why.")
            self.withheld[site, kind] += bool(withheld) or is_zero
            if WHOLE not in withheld:
                present.append(site)
        if kind == Kind.UPDATE and reasons:
            if self._needs_every_update:
                raise ClusterError(f"{reasons[0]} ε would not hold. Try --privacy_unit person.")
            if not present and len(answers) == len(self._sites.names):
                raise ClusterError(f"No site may send its update. {reasons[0]} Add sites or rows.")
        for reason in reasons:
            self._warn(reason)
        return present

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)


def _seen_terms(uploads: Uploads, sent: list[list[Arrays]]) -> dict[Reduction, Value]:
    by_source = {
        upload.source: [as_value(arrays, upload.spec) for arrays in values]
        for upload, values in zip(uploads.sent, sent, strict=True)
    }
    return {
        node: functools.reduce(node.merge, map(node.compute, values))
        for node in uploads.seen
        if (values := by_source[node.inputs[0]])
    }


def _terms(uploads: Uploads, answer: _Answer) -> dict[Reduction, Value]:
    """Returns one site's term of each reduction that is not a masked sum."""
    blank: dict[Reduction, Value] = {
        node: node.compute(as_value(zeros(node.spec), node.spec))
        for node in uploads.blank
        if isinstance(node, Gathering)
    }
    return {**blank, **answer.terms, **{node: [v] for node, v in answer.kept.items()}}


def _like(uploads: Uploads, part: Part) -> Arrays:
    """Returns arrays with the shapes and types of the terms of a part of the masked sum."""
    if part == WHOLE:
        return [array for node in uploads.masked for array in as_arrays(tuple(node.empty()))]
    for origin in uploads.declared(uploads.by_key):
        if origin.declaration.name == part[0]:
            _, *stacks, weight = zeros(origin.spec)
            return [*(np.zeros(stack.shape[1:], stack.dtype) for stack in stacks), weight]
    return []  # an aggregator has spread this key's rows over `WHOLE`


def _totals(uploads: Uploads, summed: Summed) -> dict[Reduction, Value]:
    """Returns the total of each reduction that the masked sum serves."""
    totals: dict[Reduction, Value] = {}
    if WHOLE in summed.totals:
        remaining = iter(summed.totals[WHOLE])
        totals = {node: [next(remaining) for _ in node.empty()] for node in uploads.masked}
    for node in uploads.by_key:
        (origin,) = uploads.declared([node])
        means = []
        for part, total in summed.totals.items():
            if part[0] == origin.declaration.name:
                *rows, weight = total
                means.append(
                    pooling.Pooled(origin, part, [*(r / weight for r in rows), weight], [])
                )
        values = pooling.as_declared(origin, means)
        terms = [node.compute(*computed_from({origin: v}, [*node.inputs])) for v in values]
        totals[node] = functools.reduce(node.merge, terms) if terms else None
    return totals


def _select(node: Placed, wanted: list[int] | None) -> dict[int, Value]:
    """Returns the values of these keys of a `federated_select`, or with None of all its keys."""
    if not isinstance(node, Selection):
        raise TypeError
    last_key, offered = (source.value for source in node.inputs if isinstance(source, Single))
    if wanted is None and last_key >= _MAX_KEYS:
        raise ClusterError(
            "A site's clients choose among too many keys to hide their choices by asking for all. "
            "Train without --cached_experts, or give each site one client."
        )
    keys = [*range(int(last_key) + 1)] if wanted is None else wanted
    if any(type(key) is not int for key in keys):
        raise TypeError
    rows = node.compute(tf.constant(np.array(keys, np.int32)), last_key, offered)
    return dict(zip(keys, rows, strict=True))


def _receipt(digest: str) -> KeptAtSite:
    if len(bytes.fromhex(digest)) != 32:
        raise ValueError
    return KeptAtSite(digest)
