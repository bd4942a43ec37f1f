"""Reads `--client_map`, a table that gives each example's client by row number or by key."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from pipelines.data.options import FileOptions
from pipelines.data.readers import open_sources
from pipelines.data.readers.cells import as_text
from pipelines.data.readers.source import CLIENT, Request, Source, canonical

_ROW = "row"


@dataclasses.dataclass(frozen=True)
class ClientMap:
    path: str
    sources: list[Source]

    @classmethod
    def open(cls, path: str, encoding: str | None) -> "ClientMap":
        options = FileOptions(encoding=encoding)
        sources = open_sources(path, Request(labelled=False, client="client", options=options))
        if len(sources[0].inputs) != 1 or sources[0].image_shape:
            raise InputError(
                f"{path} needs two columns: client, and one that names the examples. That is row, "
                "file for images, or a column of the input."
            )
        return cls(path, sources)

    @property
    def key(self) -> str | None:
        """The input's column that the map names examples by, unless it counts rows."""
        (column,) = self.sources[0].inputs
        return None if canonical(column) == _ROW else column

    def clients_of(self, keys: pa.ChunkedArray, *, complete: bool) -> pa.ChunkedArray:
        """Returns each key's client, or null. `complete` means that no row was rejected."""
        (name,) = self.sources[0].inputs.values()
        blocks = [block for source in self.sources for block in source.good_blocks()]
        named = pa.chunked_array([as_text(b[name].combine_chunks()) for b in blocks], pa.string())
        clients = pa.chunked_array([b[CLIENT].combine_chunks() for b in blocks], pa.string())
        firsts = clients.take(pc.index_in(named, named))
        for at in np.flatnonzero(pc.not_equal(firsts, clients).to_numpy())[:1]:
            raise InputError(
                f"{self.path} gives {named[at].as_py()!r} to both {firsts[at].as_py()!r} and "
                f"{clients[at].as_py()!r}. An example has one client: remove a line."
            )
        unknown = named.filter(pc.invert(pc.is_in(named, keys)))
        if len(unknown) == len(named) or (complete and len(unknown)):
            first = repr(unknown[0].as_py()) if len(unknown) else "nothing"
            raise InputError(
                f"{self.path} names {first}, which is not an example of the input. Name them as "
                f"the first is named: {keys[0].as_py()!r}."
            )
        return clients.take(pc.index_in(keys, named))
