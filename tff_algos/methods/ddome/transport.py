"""How experts travel between the server and a client."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, stack, take, unflatten, view
from keras_models.experts.bank import ExpertBank
from tff_algos.aggregators.top_k import PADDING, ExpertUpdates, no_rows, stacked_rows
from tff_algos.methods.ddome import cache
from tff_algos.methods.ddome.extensions import Extensions


class Received(NamedTuple):
    experts: Any  # the client's K, in the transport's own form
    bytes_down: tf.Tensor
    cache: Any  # as the client keeps it from now on


class Transport(abc.ABC):
    """`upload_specs` has, for each architecture, the `ExpertUpdates` that a client uploads. Their
    keys are rows of that architecture's stack."""

    upload_specs: list[ExpertUpdates]

    def __init__(self, bank: ExpertBank, top_k: int) -> None:
        self._bank, self._top_k = bank, top_k

    @abc.abstractmethod
    def send(self, experts: tff.Value, versions: tff.Value, keys: tff.Value, kept: Any) -> Any:
        """Gives the clients the experts that their `keys` name, inside a federated computation."""

    @abc.abstractmethod
    def receive(self, sent: Any, keys: tf.Tensor, kept: Any) -> Received:
        """Reads at a client what `send` gave it."""

    @abc.abstractmethod
    def expert(self, experts: Any, slot: int, architecture: int) -> Update:
        """Returns one of the `experts` that `receive` gave."""

    @abc.abstractmethod
    def pack(
        self, experts: Any, keys: tf.Tensor, changes: list[Update], architectures: Sequence[int]
    ) -> list[ExpertUpdates]:
        """Makes the upload from the change of each expert that a client trained."""


class FixedTransport(Transport):
    """Every client gets and uploads K experts of one architecture, as secure sums need. An anchor
    pads both, and the padding is not counted. A `hidden` client gets all M instead, since asking
    for K would tell the server which."""

    def __init__(self, bank: ExpertBank, top_k: int, hidden: bool) -> None:
        super().__init__(bank, top_k)
        self._hidden, self.upload_specs = hidden, [stacked_rows(bank.row_specs[0], top_k)]

    def send(self, experts: tff.Value, versions: tff.Value, keys: tff.Value, kept: Any) -> Any:
        if self._hidden:
            without_frozen = tff.tensorflow.computation(lambda own: Update(*own[:2]))
            return tff.federated_broadcast(tff.federated_map(without_frozen, experts))
        pick = tff.tensorflow.computation(lambda own, key: view(Update(*own[:2]), key))
        last_key = tff.federated_value(np.int32(self._bank.experts - 1), tff.SERVER)
        return tff.federated_select(keys, last_key, experts, pick)

    def receive(self, sent: Any, keys: tf.Tensor, kept: Any) -> Received:
        if self._hidden:
            return Received(take(sent, keys), tf.constant(self._bank.sizes.sum(), tf.int64), kept)
        held = sent.batch(self._top_k, drop_remainder=True).get_single_element()
        return Received(held, self._bank.bytes_of(keys), kept)

    def expert(self, experts: Any, slot: int, architecture: int) -> Update:
        return view(Update(experts.trainable, experts.statistics), slot)

    def pack(
        self, experts: Any, keys: tf.Tensor, changes: list[Update], architectures: Sequence[int]
    ) -> list[ExpertUpdates]:
        padding = self._top_k - len(changes)
        rows = stack(changes + [tf.nest.map_structure(tf.zeros_like, changes[0])] * padding)
        # Not `tf.pad`: vectorised for a block of clients, it always pads with 0.
        return [ExpertUpdates(tf.concat([keys, tf.fill([padding], PADDING)], 0), rows)]


class SparseTransport(Transport):
    """Nothing is padded. An expert comes as a flat vector of its own size, which is empty if the
    client has a recent enough copy, and a client uploads only the experts that it trained.

    `federated_select` takes integers, so a request is `1 + expert + M · (version + 1)`, with the
    version of the client's copy or -1. The request 0 asks for nothing.
    """

    def __init__(self, bank: ExpertBank, top_k: int, options: Extensions) -> None:
        super().__init__(bank, top_k)
        self._options = options
        self.upload_specs = [stacked_rows(spec, None) for spec in bank.row_specs]

    def send(self, experts: tff.Value, versions: tff.Value, keys: tff.Value, kept: Any) -> Any:
        bank, count = self._bank, self._bank.experts

        @tff.tensorflow.computation
        def ask(keys: tf.Tensor, kept: Any) -> tf.Tensor:
            held = cache.versions_of(kept, keys) if self._options.cached_experts else -1
            repeats = tf.concat([[False], tf.equal(keys[1:], keys[:-1])], 0)  # an anchor's padding
            return tf.ensure_shape(tf.where(repeats, 0, 1 + keys + count * (held + 1)), keys.shape)

        @tff.tensorflow.computation
        def answer(server: Any, request: tf.Tensor) -> cache.Download:
            key, held = (request - 1) % count, (request - 1) // count - 1
            stacks, version = bank.stacks(server[0]), server[1][key]
            is_recent = (held >= 0) & (version - held <= self._options.cache_rounds)
            needless = tf.equal(request, 0) | is_recent
            flat = tf.cond(needless, lambda: tf.zeros([0]), lambda: bank.flat(stacks, key))
            return cache.Download(version, flat)

        requests = tff.federated_map(ask, (keys, kept))
        last = tff.federated_value(np.int32(np.iinfo(np.int32).max), tff.SERVER)
        return tff.federated_select(requests, last, tff.federated_zip((experts, versions)), answer)

    def receive(self, sent: Any, keys: tf.Tensor, kept: Any) -> Received:
        downloads = [sent.skip(slot).take(1).get_single_element() for slot in range(self._top_k)]
        weights, staleness = [one.weights for one in downloads], tf.zeros_like(keys)
        bytes_down = 4 * tf.add_n([tf.size(one, tf.int64) for one in weights])
        if self._options.cached_experts:
            weights, kept = cache.use(kept, keys, downloads, self._options.cached_experts)
            staleness = tf.stack([one.version for one in downloads]) - cache.versions_of(kept, keys)
        return Received((weights, staleness), bytes_down, kept)

    def expert(self, experts: Any, slot: int, architecture: int) -> Update:
        size = self._bank.sizes[architecture] // 4
        return unflatten(experts[0][slot][:size], self._bank.row_specs[architecture])

    def pack(
        self, experts: Any, keys: tf.Tensor, changes: list[Update], architectures: Sequence[int]
    ) -> list[ExpertUpdates]:
        """A change to a stale copy is scaled down, as in FedBuff (Nguyen et al. 2022)."""
        scales = 1 / tf.sqrt(1 + tf.cast(experts[1], tf.float32))
        changes = [
            tf.nest.map_structure(functools.partial(tf.multiply, scales[slot]), change)
            for slot, change in enumerate(changes)
        ]

        def of_architecture(at: int, spec: ExpertUpdates) -> ExpertUpdates:
            if not (slots := [slot for slot, own in enumerate(architectures) if own == at]):
                return no_rows(spec)
            rows = self._bank.row(tf.gather(keys, slots)), stack([changes[slot] for slot in slots])
            return tf.nest.map_structure(_with_shape_of, ExpertUpdates(*rows), spec)

        return [of_architecture(*pair) for pair in enumerate(self.upload_specs)]


def _with_shape_of(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """Forgets the number of rows, so that all clients' uploads have one type."""
    return tf.compat.v1.placeholder_with_default(tensor, spec.shape)
