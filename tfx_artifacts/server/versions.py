"""Which version is served: the highest in the folder that loads."""

import gc
import logging
from pathlib import Path
from typing import NamedTuple

from keras_models.base.errors import InputError
from tfx_artifacts.export import saved_model
from tfx_artifacts.server.loaded import LoadedModel

_log = logging.getLogger("fedweave")
Stamp = list[tuple[Path, int, int]]


class _Failure(NamedTuple):
    stamp: Stamp
    reason: str


class Versions:
    """`refresh` runs in one thread and replaces whole values, so requests read without a lock."""

    def __init__(self, path: Path) -> None:
        self._folder = path.resolve() if saved_model.is_export(path) else path.absolute()
        self._pinned = saved_model.is_export(path)
        self._failures: dict[Path, _Failure] = {}
        self._stamp: Stamp = []
        self._dropped = False
        self.retired: tuple[int, ...] = ()
        saved_model.Export(path)  # refuses a folder without exports
        loaded = self._load_best(None)
        if not loaded:
            version, failure = next(iter(self._failures.items()))
            raise InputError(f"Can't load {version}: {failure.reason} Export or push it again.")
        self.current = loaded
        self._report_failures(set())

    @property
    def failed(self) -> dict[int, str]:
        found = self._failures.items()
        return {int(path.name): failure.reason for path, failure in found if path.name.isdecimal()}

    def refresh(self) -> None:
        """Requests under way keep the version that they began with."""
        if self._dropped:  # by now they have ended
            gc.collect()  # a graph is full of cycles
        known = set(self._failures)
        loaded = self._load_best(self.current.version)
        self._dropped = bool(loaded)
        if loaded:
            self.retired = (self.current.version, *self.retired)[:10]
            self.current = loaded
            _log.info("Serving version %d.", loaded.version)
        self._report_failures(known)

    def _load_best(self, serving: int | None) -> LoadedModel | None:
        earlier, failures, loaded = self._failures, {}, None
        for path in (
            [self._folder] if self._pinned else reversed(saved_model.numbered(self._folder))
        ):
            stamp = _stamp(path)
            if stamp and stamp == self._stamp:
                break
            if path in earlier and earlier[path].stamp == stamp:
                failures[path] = earlier[path]  # tried again only when its files change
            else:
                try:
                    loaded, self._stamp = LoadedModel(path), stamp
                    break
                except Exception as error:  # whatever a damaged file makes TensorFlow raise
                    failures[path] = _Failure(stamp, _reason(error))
            if path.name == str(serving):
                break  # its files are damaged, but what is in memory is not
        self._failures = failures
        return loaded

    def _report_failures(self, known: set[Path]) -> None:
        for path in self._failures.keys() - known:
            reason, kept = self._failures[path].reason, self.current.version
            _log.warning("Can't load %s: %s Serving version %d instead.", path, reason, kept)


def _stamp(version: Path) -> Stamp:
    found = [(file, file.stat()) for file in saved_model.content_files(version)]
    return [(file, status.st_size, status.st_mtime_ns) for file, status in found]


def _reason(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    return f"its files are missing or damaged ({type(error).__name__})."
