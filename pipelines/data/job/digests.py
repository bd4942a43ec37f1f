"""A record of the files that a dataset was made from, for lineage."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipelines.data import storage
from pipelines.data.readers.cells import text_of

_MAX_LISTED = 100
Digest = dict[str, Any]


def digests_of(files: Sequence[Path]) -> list[Digest]:
    def digest(path: Path) -> Digest:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            return {"path": text_of(path), "bytes": file.tell(), "sha256": sha256}

    return list(map(digest, files))


def listed(digests: list[Digest]) -> list[Digest]:
    """Very many files become one entry for their folder, which covers names and contents."""
    if len(digests) <= _MAX_LISTED:
        return digests
    folder = str(storage.locate(os.path.commonpath([one["path"] for one in digests])))
    content = json.dumps([[one["path"].removeprefix(folder), one["sha256"]] for one in digests])
    sha256 = hashlib.sha256(content.encode()).hexdigest()
    size = sum(one["bytes"] for one in digests)
    return [{"path": folder, "bytes": size, "sha256": sha256, "files": len(digests)}]
