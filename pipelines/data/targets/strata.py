"""Sorts rows with float targets into a few groups, which the schemes then deal like classes."""

import os
import re
from collections.abc import Sequence

import numpy as np

_BINS, _LABEL_SETS = 10, 20


def ranks_of(values: np.ndarray) -> np.ndarray:
    """Ranks the rows of `values` in lexicographic order. Equal rows get the same rank."""
    comparable = np.nan_to_num(values, nan=np.inf)
    order = np.lexsort(comparable.T[::-1])
    in_order = comparable[order]
    ranks = np.zeros(len(values), np.int64)
    ranks[order[1:]] = np.cumsum((in_order[1:] != in_order[:-1]).any(axis=1))
    return ranks


def quantile_bins(values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Returns the names of up to ten bins of about equal size, and each value's bin."""
    missing = np.isnan(values)
    edges = np.quantile(values[~missing], np.arange(1, _BINS) / _BINS, method="inverted_cdf")
    used, bins = np.unique(
        np.where(missing, _BINS, np.searchsorted(edges, values)), return_inverse=True
    )

    def name(own: np.ndarray) -> str:
        low, high = (
            np.format_float_positional(one, 4, fractional=False, trim="-")
            for one in (own.min(), own.max())
        )
        return "missing" if np.isnan(own[0]) else low if low == high else f"{low} to {high}"

    return [name(values[bins == at]) for at in range(len(used))], bins


def label_sets(values: np.ndarray, names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Returns the names of the commonest sets of labels, and the set nearest to each row."""
    present = values == 1
    _, first, codes, counts = np.unique(
        ranks_of(present), return_index=True, return_inverse=True, return_counts=True
    )
    sets = present[first].astype(np.float32)
    common = sets[np.argsort(-counts, kind="stable")[:_LABEL_SETS]]
    differences = sets @ (1 - common).T + (1 - sets) @ common.T
    shared = os.path.commonprefix(list(names))  # noqa: RUF071
    prefix = re.sub(r"[^\W_]*$", "", shared)  # such as label_
    short = [name.removeprefix(prefix) or name for name in names]
    joined = ["+".join(short[at] for at in np.flatnonzero(own)) or "none" for own in common]
    return joined, differences.argmin(axis=1)[codes]
