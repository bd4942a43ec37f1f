"""Loads and encodes the clients inside a site's parties. Text is screened here, as tokens."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.base.people import MIN_PEOPLE
from keras_models.preprocessing.encoders import Encoder, WindowEncoder, model_targets
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset, Examples
from pipelines.sites import rare_values
from pipelines.sites.site_rows import SiteRows

# Client i of a party has the number `party + (i << PLACE_BITS)`, and its seeds derive from that.
# So a site with one client trains as that client would in a simulation.
PLACE_BITS = 40
_CACHE_MEGABYTES = 1024
Rows = tuple[tf.Tensor, tf.Tensor]


class InnerClients(Dataset):
    """A site's own clients, by their numbers.

    Args:
        rows: The site's rows.
        roles: The role of each of its parties, by the party's number.
        are_merged: Whether each party is one client, with all its rows.
    """

    def __init__(self, rows: SiteRows, roles: dict[int, str], *, are_merged: bool) -> None:
        self._describe(rows.dataset.manifest)
        self.path, self.rows = rows.dataset.path, rows
        self._roles, self._are_merged = roles, are_merged
        self.by_party: dict[int, list[int]] = {}
        clients: Any = {}  # indexed as a dataset's list is
        for party, role in roles.items():
            count = 1 if are_merged else len(rows.clients_with(role))
            self.by_party[party] = [party + (place << PLACE_BITS) for place in range(count)]
            clients |= {number: {"role": role} for number in self.by_party[party]}
        self.clients = clients

    def read(self, *parts: int, share: str = "main") -> Examples:
        (number,) = parts
        place, party = divmod(number, 1 << PLACE_BITS)
        if self._are_merged:
            return self.rows.read_party(self._roles[party], share)
        return self.rows.read_client(self._roles[party], share, place)


class PartyStore(ClientStore):
    """Also screens what exists only after encoding: tokens, and a frozen model's features."""

    def __init__(self, clients: InnerClients, encoder: Encoder, run: Path) -> None:
        super().__init__(clients, encoder, run, _CACHE_MEGABYTES, len(clients.clients))
        self._inner, self._lock = clients, threading.Lock()
        self._training_rows: dict[int, Rows] = {}  # shared with the copies of `with_members`
        reads_text = encoder.features[0]["type"] == "text"
        self._screens = clients.rows.is_screened and (reads_text or bool(encoder.frozen))

    def _rows(self, number: int, split: str, sample: int | None = None, seed: int = 0) -> Rows:
        if not (
            self._screens and (self._inner.clients[number]["role"], split) == ("train", "main")
        ):
            return super()._rows(number, split, sample, seed)
        with self._lock:
            if not self._training_rows:
                self._training_rows.update(self._encode_party(number % (1 << PLACE_BITS)))
        return self._training_rows[number]

    def _encode_party(self, party: int) -> dict[int, Rows]:
        """Encodes all training rows at once, since what is rare depends on all of them."""
        numbers, encoder = self._inner.by_party[party], self._encoder
        examples, removed = self._inner.rows.read_party("train", "main"), rare_values.Removed()
        sizes = np.array([len(self._inner.read(number).labels) for number in numbers])
        ends = np.cumsum(sizes)[:-1]
        if isinstance(encoder, WindowEncoder):
            x, y, texts = (
                tensor.numpy() for tensor in encoder.windows(examples.inputs[encoder.input])
            )
            x, y = screened_windows(x, y, examples.people[texts], encoder.tokenizer.end, removed)
            ends = np.searchsorted(texts, ends)
        else:
            x = self._encode_rows(examples, removed)
            y = model_targets(encoder.features, examples.inputs, examples.labels).numpy()
        rare_values.say_removed(removed)
        pieces = zip(numbers, np.split(x, ends), np.split(y, ends), strict=True)
        return {number: (tf.constant(x), tf.constant(y)) for number, x, y in pieces}

    def _encode_rows(self, examples: Examples, removed: rare_values.Removed) -> np.ndarray:
        encoder, people = self._encoder, examples.people
        specs = encoder.input_spec.items()
        inputs = {name: tf.constant(examples.inputs[name], spec.dtype) for name, spec in specs}
        main = encoder.main(inputs)
        if encoder.features[0]["type"] == "text":  # a frozen model's features reflect words too
            main = tf.constant(screened_tokens(main.numpy(), people, removed))
        x = encoder.completed(main, inputs).numpy()
        if encoder.frozen:  # after a ReLU, a feature may be zero for all but one person
            groups = rare_values.groups_of(examples.labels, people, self._inner.task)
            width = x.shape[1] - encoder.table_width
            x[:, :width], count = rare_values.screened_rows(x[:, :width], people, groups)
            removed["features of the encoder"] = count
        return x


def screened_tokens(
    ids: np.ndarray, people: np.ndarray, removed: rare_values.Removed
) -> np.ndarray:
    """Deletes rare tokens from [rows, length], which is padded with 0. It also cuts the few
    longest texts, since a model may have a weight for each position."""
    kept = _common(ids, ids > 0, people)
    order = np.argsort(~kept, axis=1, kind="stable")
    closed_up = np.take_along_axis(np.where(kept, ids, 0), order, axis=1)
    result = np.where(_common_everywhere(closed_up, closed_up > 0, people), closed_up, 0)
    removed["tokens"] += int(np.count_nonzero(ids) - np.count_nonzero(result))
    return result


def screened_windows(
    x: np.ndarray, y: np.ndarray, people: np.ndarray, end: int, removed: rare_values.Removed
) -> tuple[np.ndarray, np.ndarray]:
    """Turns the rare tokens of `Windows` into padding, as inputs and as targets."""
    is_read = _common_everywhere(x, x != end, people)
    is_learned = _common_everywhere(y[..., 0], y[..., 1] > 0, people)
    removed["tokens"] += int(np.count_nonzero(y[..., 1]) - np.count_nonzero(is_learned))
    y = y * is_learned[..., None]
    y[~is_learned.any(axis=1), 0] = end, 1  # a batch without any target would have no loss
    return np.where(is_read, x, end), y


def _common_everywhere(ids: np.ndarray, present: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Marks the `present` cells whose token and whose position both belong to enough people."""
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    while True:  # taking out either kind may make the other rare
        kept = _common(positions, _common(ids, present, people), people)
        if np.array_equal(kept, present):
            return kept
        present = kept


def _common(codes: np.ndarray, present: np.ndarray, people: np.ndarray) -> np.ndarray:
    owners = np.broadcast_to(people[:, None], codes.shape)[present]
    holders = rare_values.people_by_code(codes[present], owners, int(codes.max(initial=0)) + 1)
    return present & (holders[codes] >= MIN_PEOPLE)
