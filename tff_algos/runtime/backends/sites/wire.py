"""The bytes of a message: MessagePack of plain data, tuples, arrays and client handles.

Reading one runs no code. A sender leaves out any array that it sent in one of its last few
messages, so frozen weights travel once, and a model that was just evaluated is not sent again.
"""

import collections
import dataclasses
import hashlib
from typing import Any

import msgpack
import numpy as np
import tensorflow as tf

from tff_algos.runtime.contexts import ClientHandle

_TUPLE, _HANDLE, _ARRAY, _SENT_BEFORE = (msgpack.ExtType(code, b"") for code in range(4))
_REMEMBERED_MESSAGES = 4
_MIN_REMEMBERED_BYTES = 256


class Malformed(ValueError):
    """The bytes are not a message."""


class UnknownArray(LookupError):
    """A message leaves out an array that its receiver does not have, as after a restart."""


class RecentArrays(collections.deque[dict[bytes, Any]]):
    """The arrays of the last few messages in one direction, by digest. A sender holds None."""

    def __init__(self) -> None:
        super().__init__(maxlen=_REMEMBERED_MESSAGES)


def encode(message: object, recent: RecentArrays | None = None) -> bytes:
    used: dict[bytes, Any] = {}
    known = collections.ChainMap(used, *(recent or ()))

    def tagged(value: object) -> object:
        if isinstance(value, tuple):
            return {_TUPLE: list(value)}
        if isinstance(value, dict):
            return dict(value)
        if isinstance(value, ClientHandle):
            return {_HANDLE: list(dataclasses.astuple(value))}
        if not isinstance(value, np.ndarray | np.generic | tf.Tensor):
            raise TypeError(f"A {type(value).__name__} can't be sent.")
        array = np.asarray(value)
        layout = [np.lib.format.dtype_to_descr(_numeric(array.dtype)), list(array.shape)]
        content, digest = array.tobytes(), None
        if recent is not None and len(content) >= _MIN_REMEMBERED_BYTES:
            hashed = hashlib.sha256(repr(layout).encode())
            hashed.update(content)
            digest = hashed.digest()[:16]
            was_sent, used[digest] = digest in known, None
            if was_sent:
                return {_SENT_BEFORE: digest}
        return {_ARRAY: [*layout, content, digest]}

    content: bytes = msgpack.packb(message, default=tagged, strict_types=True)
    if recent is not None and used:
        recent.append(used)
    return content


def decode(content: bytes, recent: RecentArrays | None = None) -> Any:
    """Returns the message, with read-only NumPy arrays in place of tensors."""
    used: dict[bytes, Any] = {}
    known = collections.ChainMap(used, *(recent or ()))

    def untagged(entry: dict[object, Any]) -> object:
        if _TUPLE in entry:
            return tuple(entry[_TUPLE])
        if _HANDLE in entry:
            return ClientHandle(*entry[_HANDLE])
        if _SENT_BEFORE in entry:
            if (digest := entry[_SENT_BEFORE]) not in known:
                raise UnknownArray
            return used.setdefault(digest, known[digest])
        if _ARRAY in entry:
            described, shape, data, digest = entry[_ARRAY]
            dtype = _numeric(np.lib.format.descr_to_dtype(described))
            array = np.frombuffer(data, dtype).reshape(shape)
            return used.setdefault(digest, array) if digest else array
        return entry

    try:
        message = msgpack.unpackb(content, object_hook=untagged, strict_map_key=False)
    # NumPy raises `SyntaxError` for some descriptions of a dtype.
    except (TypeError, ValueError, IndexError, SyntaxError, msgpack.UnpackException) as error:
        raise Malformed(type(error).__name__) from None
    if recent is not None and used:
        recent.append(used)
    return message


def _numeric(dtype: np.dtype[Any]) -> np.dtype[Any]:
    fields = [dtype[name] for name in dtype.names] if dtype.names else [dtype]
    if any(field.kind not in "biuf" for field in fields):
        raise TypeError(f"An array of {dtype} can't be sent.")
    return dtype
