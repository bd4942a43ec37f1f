"""One version in memory. It runs in a session, as in TF Serving, which frees it when dropped."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from keras_models.base.errors import InputError, check_choice
from keras_models.core.tensorflow_compat import repair_eager_mode
from tfx_artifacts.export import saved_model, warmup
from tfx_artifacts.export.drift import DriftCounter
from tfx_artifacts.server.errors import RequestError

DEFAULT_SIGNATURE = "serving_default"
KEY = "key"  # a request may name each row under this input, and gets the same back
Arrays = dict[str, np.ndarray]
# A request's ops run in turn, in the thread that calls. For one row, scheduling them would cost as
# much as running them. This executor can't pass tensors between devices, and hangs if asked to.
_ONE_CPU = config_pb2.ConfigProto(
    device_count={"CPU": 1, "GPU": 0},
    allow_soft_placement=True,
    inter_op_parallelism_threads=-1,
    experimental={"executor_type": "SINGLE_THREADED_EXECUTOR"},
)
_SEVERAL_DEVICES = config_pb2.ConfigProto(allow_soft_placement=True)


class Input(NamedTuple):
    name: str
    dtype: tf.DType
    row_shape: tuple[int, ...]

    def check_shape(self, shape: Sequence[int]) -> None:
        if not shape or tuple(shape[1:]) != self.row_shape:
            raise self.wrong_shape(f"not {list(shape)}")
        if shape[0] < 1:
            raise RequestError(f"The input {self.name!r} has no rows. Send at least one.")

    def wrong_shape(self, found: str) -> RequestError:
        shape = ", ".join(map(str, ("rows", *self.row_shape)))
        return RequestError(f"The input {self.name!r} must have the shape [{shape}], {found}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    name: str
    inputs: dict[str, Input]
    outputs: list[str]
    features: list[str]  # the inputs that have a row for each example
    call: Callable[..., list[np.ndarray]]
    drift: DriftCounter
    optional: frozenset[str] = frozenset()  # columns beside a text, which a request may leave out

    def has_key(self, names: Collection[str]) -> bool:
        """Tells whether a request has keys to return. A model's own input of that name is none."""
        return KEY in names and KEY not in self.inputs and self.name != "route"

    def check_names(self, names: Collection[str]) -> None:
        for name in names:
            if not self.has_key([name]):
                require_known(f"input of {self.name}:", name, self.inputs)
        if missing := [n for n in self.inputs if n not in names and n not in self.optional]:
            raise RequestError(
                f"The request lacks {', '.join(map(repr, missing))}. Send every input of "
                f"{self.name}, with null, NaN or an empty string for a missing value."
            )

    def complete(self, inputs: Arrays) -> Arrays:
        """Adds missing values for the optional inputs that a request left out."""
        rows, absent = len(inputs[self.features[0]]), {}
        for name in self.optional - inputs.keys():
            is_text = self.inputs[name].dtype == tf.string
            absent[name] = np.full(rows, b"", object) if is_text else np.full(rows, np.nan, "f4")
        return {**inputs, **absent}

    def check_keys(self, shape: Sequence[int], inputs: Arrays) -> None:
        if list(shape) != [rows := len(inputs[self.features[0]])]:
            raise RequestError(f"{KEY!r} must have one value for each row, {rows} in all.")

    def rows(self, inputs: Arrays) -> int:
        first, *others = self.features
        for name in others:
            if len(inputs[name]) != len(inputs[first]):
                raise RequestError(
                    f"The input {first!r} has {len(inputs[first])} rows and {name!r} has "
                    f"{len(inputs[name])}. Give every input the same rows."
                )
        return len(inputs[first])

    def check_finite(self, inputs: Arrays) -> None:
        floats = [name for name in self.features if inputs[name].dtype.kind == "f"]
        if floats and np.isinf(np.concatenate([inputs[name] for name in floats])).any():
            name = next(name for name in floats if np.isinf(inputs[name]).any())
            raise RequestError(
                f"The input {name!r} is infinite, or too large for float32, in row "
                f"{np.isinf(inputs[name]).argmax()}. Send NaN or null for a missing value."
            )

    def run(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self.call(*(inputs[name] for name in self.inputs))
        except tf.errors.InvalidArgumentError as error:
            asserted = re.search(r"assertion failed: \[(.*)\]", error.message)
            raise RequestError(
                asserted[1].replace("\\", "") if asserted else error.message
            ) from None
        return dict(zip(self.outputs, outputs, strict=True))


class LoadedModel:
    def __init__(self, path: Path) -> None:
        """Loads the version at `path`, and warms it up."""
        repair_eager_mode()
        manifest = saved_model.Export(path).manifest
        self.version = int(path.name) if path.name.isdecimal() else 1
        session = tf.compat.v1.Session(graph=tf.Graph(), config=_session_config())
        with session.graph.as_default():
            graph = tf.compat.v1.saved_model.load(session, [tf.saved_model.SERVING], str(path))
        self.definitions = dict(graph.signature_def)
        self._signatures = {
            name: _signature(session, name, self.definitions[name], manifest["features"])
            for name in manifest["signatures"]
        }
        self.values_per_row = max(
            1 + sum(math.prod(spec.row_shape) for spec in signature.inputs.values())  # and a key
            for signature in self._signatures.values()
        )
        for request in warmup.read(path):
            inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
            self.signature(request.model_spec.signature_name).run(inputs)

    def signature(self, name: str) -> Signature:
        return self._signatures[
            require_known("signature", name or DEFAULT_SIGNATURE, self._signatures)
        ]


def _session_config() -> config_pb2.ConfigProto:
    """A GPU runs part of the graph, since the ops on strings stay on the CPU."""
    only_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return _ONE_CPU if only_cpu else _SEVERAL_DEVICES


def require_known(what: str, name: str, known: Iterable[str]) -> str:
    try:
        return name if name in known else check_choice(what, name[:200], known)
    except InputError as error:
        raise RequestError(str(error)) from None


def _signature(
    session: tf.compat.v1.Session, name: str, definition: Any, features: list[dict[str, Any]]
) -> Signature:
    inputs = {
        key: Input(key, tf.as_dtype(info.dtype), tuple(tf.TensorShape(info.tensor_shape)[1:]))
        for key, info in sorted(definition.inputs.items())
    }
    outputs = sorted(definition.outputs)
    options = config_pb2.CallableOptions(
        feed=[definition.inputs[key].name for key in inputs],
        fetch=[definition.outputs[key].name for key in outputs],
    )
    call = session._make_callable_from_options(options)  # `run` spends 0.4 ms a call in Python
    if name == "generate":  # it takes prompts and settings, and no column of the dataset
        return Signature(name, inputs, outputs, list(inputs), call, DriftCounter([]))
    names = [feature["input"] for feature in features]
    optional = frozenset(feature["input"] for feature in features if feature.get("optional"))
    return Signature(name, inputs, outputs, names, call, DriftCounter(features), optional)
