"""Reads the HDF5 files of TFF's `HDF5ClientData`: an array at `examples/CLIENT/FEATURE`."""

import math
from collections.abc import Iterator

import h5py

from keras_models.base.errors import InputError
from pipelines.data import limits
from pipelines.data.readers.compression import check_expansion_limit, open_plain
from pipelines.data.readers.federated import Example, FederatedSource
from pipelines.data.readers.source import BLOCK_BYTES


class Hdf5Source(FederatedSource):
    def _examples(self) -> Iterator[Example]:
        try:
            with open_plain(self.path) as file, h5py.File(file, "r") as root:
                clients = self._member(root, "examples", h5py.Group)
                for client in sorted(clients):
                    yield from self._examples_of(client, self._member(clients, client, h5py.Group))
        except (InputError, PermissionError, MemoryError):
            raise
        except Exception:  # h5py raises errors of many kinds
            raise InputError(f"{self.path} is not a whole HDF5 file. Copy it again.") from None

    def _examples_of(self, client: str, group: h5py.Group) -> Iterator[Example]:
        arrays = {name: self._member(group, name, h5py.Dataset) for name in sorted(group)}
        lengths = {array.shape[:1] for array in arrays.values()}
        if len(lengths) > 1 or () in lengths:
            raise InputError(f"The arrays of the client {client!r} in {self.path} need one length.")
        stored = sum(array.id.get_storage_size() for array in arrays.values())
        check_expansion_limit(self.path, stored, sum(array.nbytes for array in arrays.values()))
        row_bytes = sum(a.dtype.itemsize * math.prod(a.shape[1:]) for a in arrays.values())
        if row_bytes > limits.MAX_RECORD_BYTES:
            raise InputError(
                f"An example of {self.path} has {row_bytes:,} bytes. "
                f"The limit is {limits.MAX_RECORD_BYTES:,}."
            )
        step = max(BLOCK_BYTES // max(row_bytes, 1), 1)
        for start in range(0, max(lengths, default=(0,))[0], step):
            for row in zip(*(a[start : start + step] for a in arrays.values()), strict=True):
                yield client, dict(zip(arrays, row, strict=True))

    def _member(self, group: h5py.Group, name: str, kind: type) -> h5py.HLObject:
        """Returns a group or an array, unless it is a link or its values lie in other files."""
        member = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
        if not isinstance(member, kind) or (
            isinstance(member, h5py.Dataset) and (member.external or member.is_virtual)
        ):
            raise InputError(
                f"{self.path} is not TFF's client data: see {name!r} in {group.name!r}. Store "
                "each array in the file itself, at examples/CLIENT/FEATURE."
            )
        return member
