"""Speeds up two private parts of TFF's types, which every computation that is built goes through.

Neither changes a result. Check them at each new version of TFF.
"""

import functools

import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import computation_pb2
from tensorflow_federated.python.common_libs import py_typecheck
from tensorflow_federated.python.core.impl.types import type_serialization

_read_type = type_serialization.deserialize_type


def install() -> None:
    type_serialization.deserialize_type = lambda proto: _type_of(proto.SerializeToString())
    py_typecheck.SupportsNamedTuple = _SupportsNamedTuple


@functools.lru_cache(4096)
def _type_of(serialised: bytes) -> tff.Type:
    """Each node of a computation stores its whole type, so most types are read many times."""
    return _read_type(computation_pb2.Type.FromString(serialised))


class _HasFields(type):
    def __instancecheck__(cls, value: object) -> bool:
        return hasattr(value, "_fields") and getattr(value, "_asdict", None) is not None


class _SupportsNamedTuple(metaclass=_HasFields):
    """Replaces a `typing.Protocol`, whose members Python 3.11 lists anew for each `isinstance`."""
