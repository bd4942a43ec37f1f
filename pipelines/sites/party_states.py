"""Keeps the states of a party's clients at their site. The coordinator gets one receipt for all."""

import functools
import hashlib
import logging
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from keras_models.base.errors import InputError
from pipelines.runs.checkpoint import CLIENTS, ClientStates, Entry, State, load_state, state_file
from tff_algos.runtime.backends.sites.gate import Refusal
from tfx_artifacts.store import folders

_BUNDLES = "bundles"
_log = logging.getLogger("fedweave")


class PartyStates:
    """The states of the party that trains, in one run's `folder`.

    `ids` names its clients, by the numbers under which their files are stored. The receipt for one
    client is its state's SHA-256. For several it names a bundle, which lists their files.
    """

    def __init__(self, folder: Path, ids: dict[int, str]) -> None:
        self._folder, self.ids = folder, ids
        # Each client of a pass asks for the same receipt.
        self.entries = functools.lru_cache(2)(self._entries)

    def keep(self, states: Sequence[State]) -> str:
        """Saves a new state for each client, and returns the receipt."""
        saved = ClientStates(self._folder / CLIENTS, {})
        for (number, id), state in zip(self.ids.items(), states, strict=True):
            saved.save(number, id, 0, state)
        saved.seal()  # before the coordinator can commit it
        entries = [*saved.entries.values()]
        if len(entries) == 1:
            return entries[0].sha256
        # The ids are not hashed, or the receipt could confirm a guess of them.
        receipt = hashlib.sha256("".join(entry.sha256 for entry in entries).encode()).hexdigest()
        folders.write_manifest(self._folder / _BUNDLES / receipt, "states", {"states": entries})
        return receipt

    def load(self, receipt: str, place: int) -> State:
        """Reads the state of the client at this place in the party."""
        entry = self.entries(receipt)[place]
        try:
            return load_state(self._folder / CLIENTS, entry)
        except InputError as error:
            raise _lost(error) from None

    def remove_all_but(self, receipts: Iterable[str], entries: Iterable[Entry]) -> None:
        """Removes every state that neither these receipts nor these entries list."""
        receipts = set(receipts)
        kept = [*entries, *(entry for receipt in receipts for entry in self.entries(receipt))]
        for bundle in self._folder.glob(f"{_BUNDLES}/*"):
            if bundle.name not in receipts:
                shutil.rmtree(bundle)
        ClientStates(self._folder / CLIENTS, {}).remove_all_but(kept)

    def _entries(self, receipt: str) -> list[Entry]:
        """Finds the states' files from a receipt, so that the coordinator can name no path."""
        receipt = bytes.fromhex(receipt).hex()
        if len(self.ids) == 1:
            return [Entry(id, state_file(n, 0, receipt), receipt) for n, id in self.ids.items()]
        try:
            bundle = folders.read_manifest(self._folder / _BUNDLES / receipt, "states")
        except InputError as error:
            raise _lost(error) from None
        return [Entry(*entry) for entry in bundle["states"]]


def _lost(error: InputError) -> Refusal:
    _log.error("%s", error)  # it may name a client, so it stays here
    return Refusal("its --state folder has lost a client's state. Restore that folder")
