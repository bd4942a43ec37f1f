"""Reads JSON Lines: one object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path

from pipelines.data.readers.cells import flattened, text_of
from pipelines.data.readers.records import Record, RecordSource
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import is_label
from pipelines.data.readers.text import choose_encoding, text_lines

_NO_OBJECT = "the line is not a whole JSON object. Write one object a line, with no list around."


class JsonLinesSource(RecordSource):
    def __init__(self, path: Path, request: Request) -> None:
        self.path, self._request = path, request
        self._encoding, self.notes = choose_encoding(path, request.options.encoding)
        self._names: dict[str, str] = {}  # a field's first spelling, by its canonical one
        self._find_fields(request)

    def _records(self) -> Iterator[Record]:
        for number, line in enumerate(text_lines(self.path, self._encoding), 1):
            if line.strip():
                yield self._record(number, line)

    def _record(self, number: int, line: str) -> Record:
        try:
            found = json.loads(line)
            if not isinstance(found, dict):
                return Record(number, {}, 0, _NO_OBJECT)
            for key, value in found.items():
                if isinstance(value, list) and len(value) != 1 and is_label(key, self._request):
                    found[key] = json.dumps(value, ensure_ascii=False)
            cells = flattened(found)
        except (ValueError, RecursionError):
            return Record(number, {}, 0, _NO_OBJECT)
        named = {self._name(key): value for key, value in cells.items()}
        if len(named) < len(cells):
            return Record(number, {}, 0, "two keys differ only in case or spacing. Rename one.")
        return Record(number, named, len(line))

    def _name(self, key: str) -> str:
        name = canonical(key)
        return self._names.get(name) or self._names.setdefault(name, text_of(key) or "_")
