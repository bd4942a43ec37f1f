"""The sparse round, for experts of several architectures, caches and groups.

Nothing is padded, and the server touches only the experts that clients asked for. So a round's
cost does not depend on M. A client's cache holds experts as it downloaded them, the most recently
used first. An expert's version counts the rounds that have changed it.
"""

import functools
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Tensors, Update, stack, unflatten
from keras_models.experts.bank import ExpertBank
from keras_models.experts.budgets import UNLIMITED
from keras_models.experts.routing import masked
from tff_algos.aggregators.mean import no_rows
from tff_algos.aggregators.top_k import PADDING, stacked_rows
from tff_algos.client.context import ClientContext
from tff_algos.core.types import Client, Metrics, ServerState, travelling_bytes, when
from tff_algos.methods.ddome.client import ANCHOR, Expert, Sent, train_experts
from tff_algos.methods.ddome.extensions.options import ExtendedOptions
from tff_algos.methods.ddome.process import DdomeProcess
from tff_algos.methods.ddome.round import DdomeRound, Stack, is_anchor, with_experts
from tff_algos.rounds.query import select
from tff_algos.rounds.round import ClientOutput, Selected
from tff_algos.rounds.step import with_spec
from tff_algos.rounds.uploads import Mean, MeanByKey, Upload

Cache = dict[str, Any]  # `keys` [n], `versions` [n], and flat `weights`, padded to [n, largest]
_ALIGNMENT = 64  # bytes. TensorFlow reads only memory so aligned without copying it


class Download(NamedTuple):
    version: tf.Tensor
    weights: tf.Tensor  # flat, or empty if the client is to use its own copy


def empty_cache(bank: ExpertBank) -> Cache:
    none, width = np.zeros(0, np.int32), bank.sizes.max() // 4
    return {"keys": none, "versions": none, "weights": np.zeros((0, width), np.float32)}


def _cached_versions(cache: Cache, keys: tf.Tensor) -> tf.Tensor:
    """Returns the version that the cache has of each of these experts, or -1."""
    matches = tf.equal(keys[:, None], cache["keys"])
    return tf.reduce_sum(tf.where(matches, cache["versions"] + 1, 0), axis=1) - 1


def _use_cache(
    cache: Cache, keys: tf.Tensor, downloads: list[Download], capacity: int
) -> tuple[list[tf.Tensor], Cache]:
    """Returns the weights for each key, downloaded or kept, and the cache after this use."""
    width = cache["weights"].shape[1]
    versions, vectors = zip(*downloads, strict=True)
    fresh = {
        "keys": tf.where([tf.size(vector) > 0 for vector in vectors], keys, -1),
        "versions": tf.stack(versions),
        "weights": tf.stack([tf.pad(vector, [[0, width - tf.size(vector)]]) for vector in vectors]),
    }
    # A download comes before the old copy that it replaces, so the first match is the newest.
    known = {name: tf.concat([fresh[name], cache[name]], axis=0) for name in fresh}

    def places(wanted: tf.Tensor) -> tf.Tensor:
        return tf.argmax(tf.cast(tf.equal(wanted[:, None], known["keys"]), tf.int32), axis=1)

    kept = places(tf.unique(tf.concat([keys, cache["keys"]], axis=0)).y[:capacity])
    weights = tf.unstack(tf.gather(known["weights"], places(keys)), len(downloads))
    return weights, {name: tf.gather(rows, kept) for name, rows in known.items()}


class SparseRound(DdomeRound):
    """An expert travels as a flat vector of its own size, or not at all if the client has a recent
    copy. In the place of the experts, the new state has only the rows that changed."""

    options: ExtendedOptions

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bank, self.router = self.predictor.bank, self.predictor.router
        if self.options.cached_experts:
            self.client_state_spec = {
                name: tf.TensorSpec([None, *array.shape[1:]], array.dtype)
                for name, array in empty_cache(self.bank).items()
            }
        # Each architecture's experts are an upload of their own.
        names = [f"experts_{index}" for index in range(len(self.bank.networks))]
        self._expert_uploads = names if self.bank.is_mixed else ["experts"]

    def initial_optimizer(self) -> dict[str, Any]:
        return {**super().initial_optimizer(), "versions": tf.zeros([self.bank.experts], tf.int32)}

    @property
    def takes_budgets(self) -> bool:
        return self.bank.is_mixed and not self.options.groups

    def member_spec(self) -> Client:
        budget = {"budget": tf.TensorSpec([], tf.int64)} if self.takes_budgets else {}
        return {**super().member_spec(), **budget}

    def blocks(self) -> None:
        return None

    def choose(self, sent: Sent, client: Client, group: Any = 0) -> tf.Tensor:
        """Returns K keys within the client's group and budget, sorted by architecture."""
        size, offered = self.router.group_size, self.predictor.offered(client.get("budget"))
        logits = self.router.client_logits(sent.gate, client["embedding"], group)
        top = group * size + self.router.select_in_group(logits[:, :size], offered)[0]
        top = tf.gather(top, tf.argsort(self.bank.architecture(top), stable=True))
        keys = tf.where(is_anchor(client), client["anchor"], top)
        return tf.ensure_shape(keys, [self.chosen_rows])

    def send_and_choose(self, state: Any, cohort: Any) -> tuple[Any, Any]:
        """Returns each client's `Sent` and its keys, inside the federated computation."""
        send = tff.tensorflow.computation(lambda state: self.send(state))
        choose = tff.tensorflow.computation(lambda sent, client: self.choose(sent, client))
        sent = tff.federated_broadcast(tff.federated_map(send, state))
        return sent, tff.federated_map(choose, (sent, cohort))

    def distribute(self, state: Any, cohort: Any, client_states: Any, send_all: bool) -> Any:
        """Sends the experts by `federated_select`, which takes only integers.

        So a request is `1 + expert + M · (version + 1)`, with the version of the client's copy or
        -1. The request 0 asks for nothing.
        """
        bank, count = self.bank, self.bank.experts

        @tff.tensorflow.computation
        def ask(keys: tf.Tensor, kept: Any) -> tf.Tensor:
            held = _cached_versions(kept, keys) if self.options.cached_experts else -1
            repeats = tf.concat([[False], tf.equal(keys[1:], keys[:-1])], 0)  # only an anchor's
            return tf.ensure_shape(tf.where(repeats, 0, 1 + keys + count * (held + 1)), keys.shape)

        @tff.tensorflow.computation
        def answer(offered: Any, request: tf.Tensor) -> Download:
            key, held = (request - 1) % count, (request - 1) // count - 1
            stacks, version = bank.stacks(offered[0]), offered[1][key]
            is_recent = (held >= 0) & (version - held <= self.options.cache_rounds)
            needless = tf.equal(request, 0) | is_recent
            flat = tf.cond(needless, lambda: tf.zeros([0]), lambda: bank.flat(stacks, key))
            return Download(version, flat)

        sent, keys = self.send_and_choose(state, cohort)
        requests = tff.federated_map(ask, (keys, client_states))
        offered = tff.federated_zip((state.model.experts, state.optimizer["versions"]))
        limit = 2**31 if self.options.cached_experts else 1 + count
        return tff.federated_zip(Selected(sent, keys, select(requests, limit, offered, answer)))

    def receive(self, download: Selected, keys: tf.Tensor) -> Selected:
        answers = [download.rows.skip(slot).take(1) for slot in range(self.chosen_rows)]
        return download._replace(rows=[answer.get_single_element() for answer in answers])

    def download_bytes(self, received: Selected) -> Any:
        floats = tf.add_n([tf.size(download.weights, tf.int64) for download in received.rows])
        return travelling_bytes(received.sent) + 4 * floats

    def client_step(self, received: Selected, kept: Any, context: ClientContext) -> ClientOutput:
        sent, keys, downloads = received
        vectors, staleness = [download.weights for download in downloads], tf.zeros_like(keys)
        if self.options.cached_experts:
            vectors, kept = _use_cache(kept, keys, downloads, self.options.cached_experts)
            latest = tf.stack([download.version for download in downloads])
            staleness = latest - _cached_versions(kept, keys)
        # An update of a stale copy is scaled down, as in FedBuff (Nguyen et al. 2022).
        scales = 1 / tf.sqrt(1 + tf.cast(staleness, tf.float32))
        keys = keys[:1] if context.variant == ANCHOR else keys
        train = functools.partial(self._train, sent, keys, vectors, scales, context)

        # Each set of architectures has a training loop of its own, in which every shape is known.
        sets = [*combinations_with_replacement(range(len(self.bank.networks)), keys.shape[0])]
        if len(sets) == 1:
            return train(sets[0])._replace(state=kept)
        matches = tf.reduce_all(tf.equal(self.bank.architecture(keys), sets), axis=1)
        index = tf.cast(tf.where(matches)[0, 0], tf.int32)
        branches = [functools.partial(train, architectures) for architectures in sets]
        return tf.switch_case(index, branches)._replace(state=kept)

    def _train(
        self,
        sent: Sent,
        keys: tf.Tensor,
        vectors: list[tf.Tensor],
        scales: tf.Tensor,
        context: ClientContext,
        architectures: tuple[int, ...],
    ) -> ClientOutput:
        """Trains experts whose architectures are known, and uploads only those experts."""
        bank, size = self.bank, self.router.group_size
        offered = self.predictor.offered(context.client.get("budget"))

        def gate(weights: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
            return masked(self.router.client_logits(weights, embeddings, keys[0] // size), offered)

        def expert(vector: tf.Tensor, index: int) -> Expert:
            weights = unflatten(vector[: bank.sizes[index] // 4], bank.row_specs[index])
            return Expert(bank.networks[index], weights, sent.frozen[index])

        experts = [*map(expert, vectors, architectures)]
        trained = train_experts(self.options, sent, gate, experts, keys % size, context)
        gate_update, updates = trained.weights
        updates = [
            tf.nest.map_structure(functools.partial(tf.multiply, scales[slot]), update)
            for slot, update in enumerate(updates)
        ]
        uploads = self.gate_uploads(gate_update, keys, context)
        for index, name in enumerate(self._expert_uploads):
            spec = stacked_rows(bank.row_specs[index], None)
            if slots := [slot for slot, held in enumerate(architectures) if held == index]:
                rows = bank.row(tf.gather(keys, slots)), stack([updates[slot] for slot in slots])
                uploads[name] = with_spec(rows, spec)
            else:
                uploads[name] = no_rows(spec)
        return ClientOutput(uploads, trained.loss, trained.steps)

    def gate_uploads(self, update: Update, keys: tf.Tensor, context: ClientContext) -> Any:
        """Returns what a client uploads besides its experts."""
        padded = tf.pad(keys, [[0, self.chosen_rows - keys.shape[0]]], constant_values=PADDING)
        return {"gate": update, "load": self.choices(padded, self.bank.experts, context)}

    def uploads(self) -> dict[str, Upload]:
        means = (MeanByKey(keys=count, per_client=self.chosen_rows) for count in self.bank.counts)
        return {
            "gate": Mean(),
            **dict(zip(self._expert_uploads, means, strict=True)),
            "load": self.counted(self.bank.experts, self.chosen_rows),
        }

    def next_state(self, state: ServerState, totals: Any, has_updates: tf.Tensor) -> ServerState:
        changed, versions = [], state.optimizer["versions"]
        for index, rows in enumerate(self.stacks(state)):
            means = totals[self._expert_uploads[index]]
            changed.append(self.step_rows(rows, means, self.bank.networks[index]))
            keys = self.bank.key(means.keys, index)
            versions = tf.tensor_scatter_nd_add(versions, keys[:, None], tf.ones_like(keys))
        state = self.next_gate(with_experts(state, (), ()), totals, has_updates)
        state = state._replace(optimizer={**state.optimizer, "versions": versions})
        return with_experts(state, tuple(changed), ())

    def next_gate(self, state: ServerState, totals: Any, has_updates: tf.Tensor) -> ServerState:
        """Updates all of the state but the experts."""
        return when(has_updates, self.step_gate(state, totals["gate"], totals["load"]), state)

    def stacks(self, state: ServerState) -> list[Stack]:
        """Returns what rounds change of each architecture's experts."""
        moments, experts = map(self.bank.stacks, (state.optimizer["experts"], state.model.experts))
        return [*zip(moments, [Update(*weights[:2]) for weights in experts], strict=True)]


class SparseProcess(DdomeProcess):
    """Call `run_round`, since `next` returns only the rows that changed."""

    round: SparseRound

    def client(
        self, data: Any, *, id: int | str, anchor: int | None = None, budget: int = UNLIMITED
    ) -> Client:
        limit = {"budget": tf.constant(budget, tf.int64)} if self.round.takes_budgets else {}
        return {**super().client(data, id=id, anchor=anchor), **limit}

    def run_round(self, state: ServerState, *clients: Any) -> tuple[ServerState, Metrics]:
        """Trains one round. The new state shares its experts with `state`, which is used up."""
        stored = tf.nest.map_structure(_aligned, (state.model.experts, state.optimizer["experts"]))
        output = self.next(with_experts(state, *tf.nest.map_structure(_viewed, stored)), *clients)
        state = with_experts(output.state, *stored)
        for experts, rows in zip(self.round.stacks(state), output.state.model.experts, strict=True):
            for old, new in zip(*map(tf.nest.flatten, (experts, rows.values)), strict=True):
                old[rows.keys] = new
        return state, output.metrics


def _aligned(array: np.ndarray) -> np.ndarray:
    """Returns `array` if it is aligned and writable, and otherwise a copy that is."""
    if array.flags.carray and array.ctypes.data % _ALIGNMENT == 0:
        return array
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


def _viewed(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor over the array's own memory. `tf.constant` would copy it."""
    if not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
