"""Loads the highest version in a folder that can be loaded, and follows changes to the folder."""

import gc
import logging
import math
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from keras_models.base.errors import InputError
from tfx_artifacts.export import saved_model
from tfx_artifacts.export.drift import DriftCounter
from tfx_artifacts.export.session import Session
from tfx_artifacts.server import stopping
from tfx_artifacts.server.signature import (
    DEFAULT_SIGNATURE,
    GENERATE,
    Input,
    Signature,
    require_known,
)

_log = logging.getLogger("fedweave")
Stamp = list[tuple[Path, int, int]]  # each file of a version, with its size and time of change
# A request's ops run in turn, in the thread that calls. For one row, scheduling them would cost as
# much as running them. This executor can't pass tensors between devices, and hangs if asked to.
_ONE_CPU = config_pb2.ConfigProto(
    device_count={"CPU": 1, "GPU": 0},
    allow_soft_placement=True,
    inter_op_parallelism_threads=-1,
    experimental={"executor_type": "SINGLE_THREADED_EXECUTOR"},
)
_SEVERAL_DEVICES = config_pb2.ConfigProto(allow_soft_placement=True)


class LoadedModel:
    """One warmed-up version. As in TF Serving it runs in a session, which is freed with it."""

    def __init__(self, path: Path) -> None:
        self.manifest = manifest = saved_model.Export(path).manifest
        self.version = int(path.name) if path.name.isdecimal() else 1
        # One row may keep a language model busy for minutes, in steps that dwarf a check's cost.
        edit = stopping.add_checks if GENERATE in manifest["signatures"] else None
        session = Session(path, _session_config(), edit)
        self.definitions = session.definitions
        self._signatures = {
            name: _signature(session, name, manifest["features"]) for name in manifest["signatures"]
        }
        self.values_per_row = max(
            1 + sum(math.prod(spec.row_shape) for spec in signature.inputs.values())  # and a key
            for signature in self._signatures.values()
        )
        for request in saved_model.warmup_requests(path):
            inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
            self.signature(request.model_spec.signature_name).run(inputs)

    def signature(self, name: str) -> Signature:
        name = require_known("signature", name or DEFAULT_SIGNATURE, self._signatures)
        return self._signatures[name]


def _session_config() -> config_pb2.ConfigProto:
    """Returns the fast configuration, unless a GPU shares the graph with the CPU's string ops."""
    only_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return _ONE_CPU if only_cpu else _SEVERAL_DEVICES


def _signature(session: Session, name: str, features: list[dict[str, Any]]) -> Signature:
    definition = session.definitions[name]
    inputs = {
        key: Input(key, tf.as_dtype(info.dtype), tuple(tf.TensorShape(info.tensor_shape)[1:]))
        for key, info in sorted(definition.inputs.items())
    }
    outputs, call = sorted(definition.outputs), session.prepare(name)
    if name == GENERATE:  # it takes prompts and settings, and no column of the dataset
        texts = tuple(key for key, spec in inputs.items() if spec.dtype == tf.string)
        return Signature(name, inputs, outputs, list(inputs), call, DriftCounter([]), texts=texts)
    names = [feature["input"] for feature in features]
    optional = frozenset(feature["input"] for feature in features if feature.get("optional"))
    texts = tuple(feature["input"] for feature in features if feature["type"] == "text")
    return Signature(name, inputs, outputs, names, call, DriftCounter(features), optional, texts)


class Versions:
    """Holds the version that is served, and knows which newer ones failed to load.

    `refresh` runs in one thread and replaces whole values, so requests read without a lock.
    """

    def __init__(self, path: Path) -> None:
        self._folder = path.resolve() if saved_model.is_export(path) else path.absolute()
        self._pinned = saved_model.is_export(path)
        self._failures: dict[Path, tuple[Stamp, str]] = {}  # with the reason for each
        self._stamp: Stamp = []
        self._dropped = False
        self.retired: tuple[int, ...] = ()
        saved_model.Export(path)  # refuses a folder without exports
        loaded = self._load_best(None)
        if not loaded:
            version, (_, reason) = next(iter(self._failures.items()))
            raise InputError(f"Can't load {version}: {reason} Export or push it again.")
        self.current = loaded
        self._report_failures(set())

    @property
    def failed(self) -> dict[int, str]:
        failures = self._failures.items()
        return {int(path.name): reason for path, (_, reason) in failures if path.name.isdecimal()}

    def refresh(self) -> None:
        """Switches to the best version. Requests under way keep the one that they began with."""
        if self._dropped:  # the requests to the replaced version have ended by now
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
        """Loads the highest version that loads. Returns None if that is in memory already."""
        earlier, failures, loaded = self._failures, {}, None
        paths = [self._folder] if self._pinned else saved_model.numbered(self._folder)
        for path in reversed(paths):
            stamp = _stamp(path)
            if stamp and stamp == self._stamp:
                break
            if path in earlier and earlier[path][0] == stamp:
                failures[path] = earlier[path]  # tried again only when its files change
            else:
                try:
                    loaded, self._stamp = LoadedModel(path), stamp
                    break
                except InputError as error:
                    failures[path] = stamp, str(error)
                except Exception as error:  # whatever a damaged file makes TensorFlow raise
                    reason = f"its files are missing or damaged ({type(error).__name__})."
                    failures[path] = stamp, reason
            if path.name == str(serving):
                break  # its files are damaged, but what is in memory is not
        self._failures = failures
        return loaded

    def _report_failures(self, known: set[Path]) -> None:
        for path in self._failures.keys() - known:
            (_, reason), kept = self._failures[path], self.current.version
            _log.warning("Can't load %s: %s Serving version %d instead.", path, reason, kept)


def _stamp(version: Path) -> Stamp:
    files = [(file, file.stat()) for file in saved_model.content_files(version)]
    return [(file, status.st_size, status.st_mtime_ns) for file, status in files]
