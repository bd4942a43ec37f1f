"""Which of a client's values leave its site in a pass, and how the coordinator checks them.

Both sides work this out from the computation's types, so neither has to trust the other's word.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow_federated as tff

from tff_algos.runtime.engine import tensors, values
from tff_algos.runtime.engine.passes import Pass
from tff_algos.runtime.engine.placed import Gathering, Placed
from tff_algos.runtime.engine.tensors import Value

_CLIP_TOLERANCE = 1.001  # for rounding


class Uploads(NamedTuple):
    """The client values that a pass reads, with the type of each."""

    summed: dict[Placed, tff.Type]  # sent, and aggregated by the coordinator
    gathered: dict[Placed, tff.Type]  # sent, except for tensors whose size depends on the rows
    masked: dict[Placed, tff.Type]  # sent only inside a secure sum
    kept: dict[Placed, tff.Type]  # never sent: a result of the same type as a client's argument

    @classmethod
    def of(cls, work: Pass, signature: tff.FunctionType) -> "Uploads":
        taken = [
            one.member for one in tensors.leaves(signature.parameter) if values.is_per_client(one)
        ]
        uploads = cls({}, {}, {}, {})
        for node in work.reductions:
            if not isinstance(node, Gathering):
                group = uploads.masked if node.secure else uploads.summed
            elif any(one.is_assignable_from(node.spec) for one in taken):
                group = uploads.kept
            else:
                group = uploads.gathered
            group[node.inputs[0]] = node.spec
        return uploads

    @property
    def sums_have_fixed_sizes(self) -> bool:
        specs = (
            *(one for one in self.summed.values() if not _is_keyed(one)),
            *self.masked.values(),
        )
        return all(_is_fixed(leaf) for spec in specs for leaf in tensors.leaves(spec))

    @property
    def masked_size(self) -> int:
        specs = self.masked.values()
        return sum(math.prod(leaf.shape) for spec in specs for leaf in tensors.leaves(spec))


def outgoing(value: Value, spec: tff.Type, withheld: Collection[str]) -> list[np.ndarray]:
    """Returns the flat arrays to send. One that may hold an entry for each row is left empty, and
    fields with a `withheld` name are zeros."""
    each = zip(
        tensors.flatten(value), tensors.leaves(spec), _may_leave(spec, withheld), strict=True
    )
    is_keyed = _is_keyed(spec)
    return [
        np.asarray(tensor) if leaves or is_keyed else np.zeros(_sent_shape(leaf), leaf.dtype)
        for tensor, leaf, leaves in each
    ]


def _may_leave(spec: tff.Type, withheld: Collection[str]) -> Iterator[bool]:
    if not isinstance(spec, tff.StructType):
        yield _is_fixed(spec)
        return
    for name, field in tff.structure.iter_elements(spec):
        yield from (allowed and name not in withheld for allowed in _may_leave(field, withheld))


def fault_of(sent: object, uploads: Uploads, *, trains: bool, clip: float | None) -> str | None:
    """Says what is wrong with one client's upload, or returns None.

    If the computation `trains`, the client's update is in its float tensors other than scalars:
    those of its weighted sums if it has any, since the others are then only reports.
    """
    specs = [*uploads.summed.values(), *uploads.gathered.values()]
    if not isinstance(sent, list) or len(sent) != len(specs) or not all(map(_fits, sent, specs)):
        return "it has the wrong types or shapes"
    summed, gathered = sent[: len(uploads.summed)], sent[len(uploads.summed) :]
    checked = sent if trains else summed  # a client's score is NaN where it is not defined
    if not all(np.isfinite(array).all() for arrays in checked for array in arrays):
        return "it holds NaN or infinity"
    weighted = [own for own, spec in zip(summed, specs, strict=False) if _is_weighted(spec)]
    if any(own[-1] < 0 for own in weighted):
        return "its weight is negative"
    if trains and clip and max(_norm(weighted or summed), _norm(gathered)) > clip * _CLIP_TOLERANCE:
        return f"it is longer than the clip, {clip:g}"
    return None


def _is_fixed(leaf: tff.Type) -> bool:
    return isinstance(leaf, tff.TensorType) and leaf.shape is not None and None not in leaf.shape


def _sent_shape(leaf: tff.TensorType, keys: int = 0) -> tuple[int, ...]:
    if leaf.shape is None:
        return (0,)
    return tuple(keys if size is None else size for size in leaf.shape)


def _fits(arrays: object, spec: tff.Type) -> bool:
    if not isinstance(arrays, list) or not all(isinstance(one, np.ndarray) for one in arrays):
        return False
    keys = arrays[0].size if arrays and _is_keyed(spec) else 0
    wanted = [(leaf.dtype, _sent_shape(leaf, keys)) for leaf in tensors.leaves(spec)]
    return [(one.dtype, one.shape) for one in arrays] == wanted


def _is_weighted(spec: tff.Type) -> bool:
    """Recognises the pair of a value and its weight, which every weighted aggregator takes."""
    is_pair = isinstance(spec, tff.StructType) and len(spec) == 2 and not dir(spec)
    return is_pair and spec[1] == tff.TensorType(np.float32)


def _is_keyed(spec: tff.Type) -> bool:
    """Recognises what the top-k aggregator takes. It has a row for each expert that the client
    trained, so its size may vary, but not with the client's rows."""
    if not (_is_weighted(spec) and isinstance(spec[0], tff.StructType)):
        return False
    shapes = [leaf.shape for leaf in tensors.leaves(spec[0])]
    return dir(spec[0]) == ["keys", "values"] and all(one and None not in one[1:] for one in shapes)


def _norm(groups: list[list[np.ndarray]]) -> float:
    floats = (one for arrays in groups for one in arrays if one.ndim and one.dtype.kind == "f")
    return math.sqrt(sum(np.square(one, dtype=np.float64).sum() for one in floats))
