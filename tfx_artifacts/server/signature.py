"""Checks a request's inputs against one of the model's signatures, and runs it."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.base.errors import InputError, check_choice
from keras_models.generation.options import MAX_WRITTEN_TOKENS
from tfx_artifacts.export.drift import DriftCounter
from tfx_artifacts.export.saved_model import PER_CLIENT_SIGNATURES

DEFAULT_SIGNATURE, GENERATE = "serving_default", "generate"
KEY = "key"  # under this input a request may name each row, and the response repeats the names
Arrays = dict[str, np.ndarray]
_MAX_REASON = 1000  # characters; a reason may quote the request, and gRPC sends it in a header
# Each of these alone is the most work of a short request, and the size of a long one's slices.
_SHORT_ROWS, _SHORT_TEXT_BYTES, _SHORT_TOKENS = 1024, 1 << 16, 256
_SHORT_VALUES = 1 << 20  # of images and other arrays


class RequestError(Exception):
    """Refuses a request, with a reason for its sender and an HTTP status."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason if len(reason) <= _MAX_REASON else reason[:_MAX_REASON] + "…")
        self.status = status


class Input(NamedTuple):
    name: str
    dtype: tf.DType
    row_shape: tuple[int, ...]

    def check_shape(self, shape: Sequence[int]) -> None:
        if not shape or tuple(shape[1:]) != self.row_shape:
            raise self.wrong_shape(f"not {list(shape)}")
        if shape[0] < 1:
            raise RequestError(f"The input {self.name!r} has no rows. Send at least one.")

    def wrong_shape(self, problem: str) -> RequestError:
        shape = ", ".join(map(str, ("rows", *self.row_shape)))
        return RequestError(f"The input {self.name!r} must have the shape [{shape}], {problem}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    name: str
    inputs: dict[str, Input]
    outputs: list[str]
    features: list[str]  # the inputs that have a row for each example
    call: Callable[[Arrays], Arrays]
    drift: DriftCounter
    optional: frozenset[str] = frozenset()  # columns beside a text, which a request may leave out
    texts: tuple[str, ...] = ()  # the inputs whose length adds to the work

    def has_key(self, names: Collection[str]) -> bool:
        """Tests whether a request has keys to return, and not a model's input of that name."""
        return KEY in names and KEY not in self.inputs and self.name not in PER_CLIENT_SIGNATURES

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
        """Returns the number of rows, and refuses inputs that differ in it."""
        first, *others = self.features
        for name in others:
            if len(inputs[name]) != len(inputs[first]):
                raise RequestError(
                    f"The input {first!r} has {len(inputs[first])} rows and {name!r} has "
                    f"{len(inputs[name])}. Give every input the same rows."
                )
        return len(inputs[first])

    def tokens(self, inputs: Arrays) -> np.ndarray:
        """Returns how many tokens the model may draw for each row of a request to `generate`."""
        return np.clip(inputs["tokens"], 1, MAX_WRITTEN_TOKENS)  # the graph refuses the others

    def work(self, inputs: Arrays) -> np.ndarray:
        """Estimates the work for each row. A request is short if its work adds up to at most 1."""
        if self.name == GENERATE:
            work = self.tokens(inputs) / _SHORT_TOKENS
        else:
            first = inputs[self.features[0]]
            work = np.full(
                len(first), max(1 / _SHORT_ROWS, math.prod(first.shape[1:]) / _SHORT_VALUES)
            )
        for name in self.texts:
            work = np.maximum(work, [len(text) / _SHORT_TEXT_BYTES for text in inputs[name]])
        return work

    def slices(self, inputs: Arrays) -> list[Arrays]:
        """Cuts a long request between its rows, unless they are one client's and stay together."""
        if self.name not in (DEFAULT_SIGNATURE, GENERATE):
            return [inputs]
        work = self.work(inputs)
        _, starts = np.unique(np.floor(np.cumsum(work) - work), return_index=True)
        bounds = itertools.pairwise([*starts, len(work)])
        return [{name: cells[a:b] for name, cells in inputs.items()} for a, b in bounds]

    def check_finite(self, inputs: Arrays) -> None:
        floats = [name for name in self.features if inputs[name].dtype.kind == "f"]
        if floats and np.isinf(np.concatenate([inputs[name] for name in floats], axis=None)).any():
            name = next(name for name in floats if np.isinf(inputs[name]).any())
            raise RequestError(
                f"The input {name!r} is infinite, or too large for float32, in row "
                f"{np.argwhere(np.isinf(inputs[name]))[0, 0]}. Send NaN or null if it is missing."
            )

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self.call(inputs)
        except tf.errors.InvalidArgumentError as error:
            asserted = re.search(r"assertion failed: \[(.*)\]", error.message)
            raise RequestError(
                asserted[1].replace("\\", "") if asserted else error.message
            ) from None


def require_known(what: str, name: str, known: Iterable[str]) -> str:
    """Returns `name` if it is known, and otherwise refuses the request with the nearest."""
    try:
        return name if name in known else check_choice(what, name[:200], known)
    except InputError as error:
        raise RequestError(str(error)) from None
