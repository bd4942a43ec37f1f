"""Keeps people's rows from being worked out of a site's update.

A dense layer's update is a weighted sum of its input rows, and a search that matches gradients
takes that sum apart, even for hundreds of people. Noise stops that search, in any architecture. It
can't hide a row that stands out of the sum, so the site first looks for those, and zeroes them.

This is no differential privacy: it stops the attacks of `benchmarks/sites/reconstruction.py`.
"""

import functools
import hashlib
import math
import statistics
import threading
from collections.abc import Callable

import cachetools
import numpy as np

from keras_models.base.people import MIN_PEOPLE

MIN_PEOPLE_ALONE = 40  # behind an update that is not hidden among other sites' updates
_MIN_UNITS = 16  # narrower layers give too few equations to solve for that many rows
_PEOPLE_PER_UNIT = 10  # and so does any layer, with more people than this
_NOISE_POWER = 1.5  # relative to the update's, with one person for each unit
_MAX_NOISE = 2.0  # as a multiple of an array's root mean square
_ALONE_NOISE = 1.5  # times as much, if no other site's rows are mixed in
# Noise that is new in each round would average out, and noise that stays would cancel in a
# difference. So one part is new, and the other parts last for these numbers of rounds.
_LASTS = (16, 256)
_KEYING_ROWS, _CACHED_BYTES = 256, 2**27
_NEARER = 3.0  # a direction shows a person if it is this much nearer to them than to the fifth
_CHANCE = 1e-3  # that a direction among few columns does so by accident
_FEW_COLUMNS, _ROUNDING = 8, 3e-7
_MAIN_DIRECTIONS, _POWER_STEPS = 2, 4
_MAIN_SHARE = 0.1  # of a kernel's power, below which a direction is not a main one
_USED_TOKEN_POWER = 4.0  # how much more a table's rows move if the site has their tokens
Say = Callable[[str], None]


def blanked(
    update: list[np.ndarray],
    inputs: list[np.ndarray],
    people: np.ndarray,
    *,
    alone: bool,
    max_people: int | None = None,
    name: str = "",
    round_number: int = 0,
    say: Say = lambda _: None,
) -> list[np.ndarray]:
    """Returns the update as it may leave the site: without single people's rows, and with noise.

    The result can be longer than the update. Equal updates get equal noise, so a run can be
    repeated, and asking twice tells nothing new.

    Args:
        update: One upload's flat arrays, for the whole site.
        inputs: The tensors that have a row for each example, other than the labels.
        people: The person of each row.
        alone: Whether no other site is in the sum.
        max_people: The most people that the update comes from, if it uses only some rows.
        name: Tells this upload from the site's others, whose noise must differ.
        round_number: The number of the round.
        say: Gets what was done, as the end of a sentence that starts with "This site".
    """
    level = noise_level(update, min(len(np.unique(people)), max_people or len(people)), alone)
    for tensor in inputs:
        rows = tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))
        if alone:
            update = _without_token_tables(update, rows, say)
        if rows.dtype.kind == "f":
            update = _without_rows(update, rows, people, say)
    if not level:
        return update
    say("adds noise to its updates, so that its rows can't be worked out of them")
    secret = hashlib.sha256(b"".join(tensor[:_KEYING_ROWS].tobytes() for tensor in inputs)).digest()
    blocks = tuple(round_number // rounds for rounds in _LASTS)
    return [
        _noisy(array, level, _lasting_noise((secret, name, index), blocks, array.shape))
        if _is_kernel(array)
        else array
        for index, array in enumerate(update)
    ]


def noise_level(update: list[np.ndarray], people: int, alone: bool) -> float:
    """Returns the noise that each kernel gets, as a multiple of its root mean square.

    Each unit gives the attacker as many equations as each person gives unknowns. Other sites'
    people don't count, since their rows may be easy to tell from this site's.
    """
    units = max((array.shape[-1] for array in update if array.ndim > 1), default=0)
    excess = units / max(people, 1) - 1 / _PEOPLE_PER_UNIT
    if excess <= 0 or (units < _MIN_UNITS and people >= MIN_PEOPLE_ALONE):
        return 0.0
    return min(math.sqrt(_NOISE_POWER * excess), _MAX_NOISE) * (_ALONE_NOISE if alone else 1)


def _is_kernel(array: np.ndarray) -> bool:
    """Vectors are left alone: they hold little, and some are batch norm's variances."""
    return array.ndim > 1 and array.dtype.kind == "f" and bool(array.any())


def _noisy(kernel: np.ndarray, level: float, lasting: np.ndarray) -> np.ndarray:
    """Adds Gaussian noise. The key of its new part is the kernel, which only this site knows."""
    noise = _normal(kernel.tobytes(), kernel.shape) + lasting
    deviation = level * float(np.linalg.norm(kernel)) / math.sqrt(kernel.size * (1 + len(_LASTS)))
    return np.asarray(kernel + deviation * noise, kernel.dtype)


@cachetools.cached(cachetools.LRUCache(_CACHED_BYTES, lambda a: a.nbytes), lock=threading.Lock())
def _lasting_noise(key: object, blocks: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    return np.sum([_normal(repr((key, block)).encode(), shape) for block in enumerate(blocks)], 0)


def _normal(key: bytes, shape: tuple[int, ...]) -> np.ndarray:
    stream = hashlib.shake_128(hashlib.sha256(key).digest())
    draws = np.frombuffer(stream.digest(2 * math.prod(shape)), "<u2").reshape(shape)
    return _normal_quantiles().take(draws)


@functools.cache
def _normal_quantiles() -> np.ndarray:
    quantile = statistics.NormalDist().inv_cdf
    return np.array([quantile((step + 0.5) / 2**16) for step in range(2**16)], np.float32)


def _without_rows(
    update: list[np.ndarray], rows: np.ndarray, people: np.ndarray, say: Say
) -> list[np.ndarray]:
    """Zeroes each unit that points at a person. If a whole kernel does, it zeroes the update,
    since the other layers then describe that person too."""
    result = [*update]
    for index, array in enumerate(update):
        if not _is_kernel(array) or array.shape[-2] != rows.shape[1]:
            continue
        stacked = np.moveaxis(array, -2, 0)  # it may hold several experts' kernels
        units = stacked.reshape(len(stacked), -1)
        shows = _show_a_person(units, rows, people)
        if shows[units.shape[1] :].any():
            say("sends zeros for an update that is mostly one person's, since it shows their row")
            return [*map(np.zeros_like, update)]
        is_blanked = shows[: units.shape[1]].reshape(stacked.shape[1:])
        if is_blanked.any():
            say("zeroes the units of an update that would show a person's row")
            result[index] = np.moveaxis(stacked * ~is_blanked, 0, -2)
    return result


def _show_a_person(units: np.ndarray, rows: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Marks the columns of `units`, and after them the kernel's main directions, that point at a
    row or a person's mean row which fewer than five people come near."""
    if (columns := np.count_nonzero(rows.any(axis=0))) < 2:
        return np.zeros(units.shape[1], bool)
    order = np.argsort(people, kind="stable")
    _, starts = np.unique(people[order], return_index=True)
    has_groups = len(starts) < len(rows)
    rows = rows[order] if has_groups else rows
    # Anyone could subtract the mean row. With few columns, too little would be left to compare.
    common = _unit_length(rows.mean(axis=0, keepdims=True)) * bool(columns > _FEW_COLUMNS)

    def apart(vectors: np.ndarray) -> np.ndarray:
        return np.asarray(vectors - (vectors @ common.T) * common)

    directions = apart(units.T)
    directions = _unit_length(np.vstack([directions, _main_directions(directions)]))
    cosines = np.abs(directions @ _unit_length(apart(rows)).T)
    if has_groups:
        means = _unit_length(apart(np.add.reduceat(rows, starts)))
        cosines = np.maximum(np.maximum.reduceat(cosines, starts, 1), np.abs(directions @ means.T))
    cosines = np.pad(cosines, [(0, 0), (0, max(MIN_PEOPLE - len(starts), 0))])
    nearest = np.partition(cosines, -MIN_PEOPLE, axis=1)[:, -MIN_PEOPLE:]
    # These are squared sines.
    first, fifth = (1 - np.minimum(c, 1) ** 2 for c in (nearest.max(axis=1), nearest[:, 0]))
    nearer = max(_NEARER, ((MIN_PEOPLE - 1) / _CHANCE) ** (1 / (columns - 1)))
    return np.asarray((first + _ROUNDING) * nearer**2 < fifth)


def _main_directions(vectors: np.ndarray) -> np.ndarray:
    """Approximates the first right singular vectors, far faster than a full decomposition."""
    vectors = vectors / max(float(np.abs(vectors).max()), 1e-30)
    basis = vectors[np.argsort(-np.einsum("ij,ij->i", vectors, vectors))[:_MAIN_DIRECTIONS]].T
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(vectors.T @ (vectors @ basis))[0]
    _, sizes, rotation = np.linalg.svd(vectors @ basis, full_matrices=False)
    return np.asarray(rotation[sizes**2 > _MAIN_SHARE * np.vdot(vectors, vectors)] @ basis.T)


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def _without_token_tables(update: list[np.ndarray], rows: np.ndarray, say: Say) -> list[np.ndarray]:
    """Zeroes each array with an axis along which the site's tokens stand out from the others."""
    tokens = _tokens_in(rows)

    def shows_tokens(array: np.ndarray, axis: int) -> bool:
        if array.shape[axis] <= max(tokens[-1], len(tokens)):
            return False
        power = np.square(np.moveaxis(array, axis, 0)).reshape(array.shape[axis], -1).sum(axis=1)
        unused = np.delete(power, tokens)
        return bool(np.median(power[tokens]) > _USED_TOKEN_POWER * np.median(unused))

    def is_table(array: np.ndarray) -> bool:
        return tokens.size > 1 and any(shows_tokens(array, axis) for axis in range(array.ndim))

    are_tables = [array.dtype.kind == "f" and is_table(array) for array in update]
    if any(are_tables):
        say("withholds the update of a table of tokens: without other sites, it shows its words")
    return [np.zeros_like(a) if table else a for a, table in zip(update, are_tables, strict=True)]


def _tokens_in(rows: np.ndarray) -> np.ndarray:
    """Lists the token ids in rows of text, or of text that is packed together with a table."""
    if rows.dtype.kind == "f":
        scaled = rows * 2.0**15
        rows = scaled[:, np.all((scaled == np.round(scaled)) & (rows >= 0) & (rows < 1), axis=0)]
    return np.unique(rows[rows > 0]).astype(int)
