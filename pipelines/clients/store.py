"""Loads what a `ClientHandle` names. A runtime calls it from inside that client's work."""

import contextlib
import contextvars
import copy
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.core.tensorflow_compat import cpu_tensor
from keras_models.preprocessing.encoders import Encoder
from pipelines.clients.cache import byte_cache
from pipelines.data.dataset import Dataset
from pipelines.runs.checkpoint import CLIENTS, ClientStates, Entry, load_state
from tff_algos.core.types import Client
from tff_algos.runtime import Block, ClientHandle

# The cache holds this many cohorts at most. In a larger population a client seldom comes back.
CACHED_COHORTS = 25
_AHEAD_BYTES = 64_000_000
_sharing = contextvars.ContextVar[dict[str, Any] | None]("sharing", default=None)


class ClientStore:
    """Loads the clients of one run. A handle's `kind` says what is loaded:

    - `rows`: the encoded `(x, y)` of a split. The arguments `sample` and `seed` draw some of them.
    - `rows_with_people`: all those rows, and the person of each as int32. They come together, so
      that a coordinator can't pair the rows with people of its own choosing.
    - `member`: what a round takes, which only a store from `with_members` can load.
    - `state`: what the client kept from its last round.
    """

    _make_member: Callable[..., Client]

    def __init__(
        self, dataset: Dataset, encoder: Encoder, run: Path, cache_megabytes: int, cohort_size: int
    ) -> None:
        self._dataset, self._encoder = dataset, encoder
        self._states = run / CLIENTS
        eighth = cache_megabytes << 17  # the server's own rows have the last eighth
        self._cached_rows = byte_cache(2 * eighth)
        self._shared_rows = _shared_cache(dataset, encoder, 2 * eighth)
        self._member_limits = 5 * eighth, 5 * eighth // (CACHED_COHORTS * cohort_size)
        self._cached_members = byte_cache(*self._member_limits)

    def with_members(self, make_member: Callable[..., Client]) -> "ClientStore":
        """Returns a store for a method's rounds, which shares the rows that are cached. It makes
        each member by calling `make_member(rows, id=number, **arguments)`."""
        store = copy.copy(self)
        store._make_member, store._cached_members = make_member, byte_cache(*self._member_limits)
        return store

    def load(self, handle: ClientHandle) -> Any:
        arguments: dict[str, Any] = dict(handle.arguments)
        if handle.kind == "state":
            return load_state(self._states, Entry(**arguments))
        if handle.kind == "rows":
            return self._rows(handle.client, handle.split, **arguments)
        if handle.kind == "rows_with_people":
            people = tf.constant(self.people(handle.client, handle.split))
            return self._rows(handle.client, handle.split), people
        if handle.kind == "people":
            return tf.constant(self.people(handle.client, handle.split))
        return self._member(handle, lambda: self._rows(handle.client, handle.split))

    def people(self, number: int, split: str) -> np.ndarray:
        """Returns the number of each encoded row's person."""

        def read() -> tf.Tensor:
            examples = self._dataset.read(number, share=split)
            people = examples.people[self._encoder.source_rows(examples.inputs)]
            return tf.constant(people, tf.int32)

        return self._cached_rows(("people", number, split), read).numpy()

    def read_ahead(self, handles: Sequence[ClientHandle]) -> None:
        """Encodes a cohort's rows together and caches them, if they are few enough to fit."""
        encoder, rows = self._encoder, sum(map(self.size_of, handles))
        if not _is_plain(encoder) or any(handle.split != "main" for handle in handles):
            return
        if 4 * rows * math.prod(encoder.shape) > min(self._member_limits[0] // 4, _AHEAD_BYTES):
            return
        sizes, values = self._read_block(handles)
        x, y = (np.split(tensor.numpy(), np.cumsum(sizes[:-1])) for tensor in values)
        for handle, *rows_of_client in zip(handles, x, y, strict=True):
            self._member(handle, functools.partial(_as_tensors, rows_of_client))

    def size_of(self, handle: ClientHandle) -> int:
        """Returns how many rows the handle names, without reading them."""
        return self._dataset.clients[handle.client]["shares"][handle.split]

    def load_block(self, handles: Sequence[ClientHandle]) -> Block:
        """Encodes the clients' rows together, unless a frozen model makes each worth caching."""
        split = handles[0].split
        numbers = tuple(handle.client for handle in handles)
        all_rows = {(h.kind, h.split, h.arguments) for h in handles} == {("rows", split, ())}
        if not all_rows or self._encoder.frozen:
            return Block.of([*map(self.load, handles)])
        # The block is cached because validation recurs, and a summary scores the test rows twice.
        return self._cached_rows((numbers, split), lambda: self._read_block(handles))

    def _read_block(self, handles: Sequence[ClientHandle]) -> Block:
        numbers = (handle.client for handle in handles)
        inputs, y, *_ = self._dataset.read(*numbers, share=handles[0].split)
        sizes = np.array([*map(self.size_of, handles)], np.int32)
        if sizes.sum() != len(y):
            raise ValueError("The clients' files don't hold the rows that are listed for them.")
        return Block(sizes, self._encoder.examples(inputs, y))

    def _member(self, handle: ClientHandle, rows: Callable[[], Any]) -> Client:
        def make() -> Client:
            member = self._make_member(rows(), **{"id": handle.client, **dict(handle.arguments)})
            if "people" in member:  # a round that protects each person leaves this to the store
                return {**member, "people": tf.constant(self.people(handle.client, handle.split))}
            return member

        return self._cached_members(handle, make)

    def _is_cached(self, number: int, split: str) -> bool:
        """Says whether to cache rows: those that are read often, or that are costly to encode."""
        validates = "validation" in (split, self._dataset.clients[number]["role"])
        return validates or bool(self._encoder.frozen)

    def _rows(
        self, number: int, split: str, sample: int | None = None, seed: int = 0
    ) -> tuple[tf.Tensor, tf.Tensor]:
        def read() -> tuple[tf.Tensor, tf.Tensor]:
            inputs, y, *_ = self._dataset.read(number, share=split)
            if sample:
                rows = np.random.default_rng([seed, number]).permutation(len(y))[:sample]
                inputs, y = {name: cells[rows] for name, cells in inputs.items()}, y[rows]
            return self._encoder.examples(inputs, y)

        key = number, split, sample, seed
        if self._shared_rows:
            return self._shared_rows(key, read)
        return self._cached_rows(key, read) if sample or self._is_cached(number, split) else read()


@contextlib.contextmanager
def sharing_rows() -> Iterator[None]:
    """Lets consecutive runs on one dataset share its encoded rows, inside a `with` block."""
    token = _sharing.set({})
    try:
        yield
    finally:
        _sharing.reset(token)


def _shared_cache(dataset: Dataset, encoder: Encoder, budget: int) -> Callable[..., Any] | None:
    """Returns this dataset's cache inside `sharing_rows`, and drops that of any other dataset."""
    if (caches := _sharing.get()) is None or not _is_plain(encoder):
        return None
    key = json.dumps([dataset.manifest["fingerprint"], encoder.features, budget])
    if key not in caches:
        caches.clear()
        caches[key] = byte_cache(budget)
    return caches[key]


def _is_plain(encoder: Encoder) -> bool:
    """Says whether a row's encoding depends on the features alone, and on no other row."""
    return type(encoder) is Encoder and not encoder.frozen


def _as_tensors(arrays: list[np.ndarray]) -> tuple[tf.Tensor, ...]:
    """Copies the arrays, since a cached view would keep its whole cohort's rows in memory."""
    return tuple(cpu_tensor(array.copy(), tf.as_dtype(array.dtype)) for array in arrays)


def state_handle(states: ClientStates, number: int) -> ClientHandle | None:
    """Names a client's saved state, or returns None if it has never had one."""
    entry = states.entries.get(number)
    return entry and ClientHandle(number, "state", arguments=tuple(entry._asdict().items()))
