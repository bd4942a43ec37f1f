"""Counts the words of texts, as a classifier's tokeniser finds them, to choose its length."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LIMITS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_WORD = r"[\p{Han}\pP\pS]|[^\s\p{Han}\pP\pS]+"
_SAMPLE_ROWS = 500


def longer_than(texts: Sequence[pa.ChunkedArray]) -> np.ndarray:
    """Estimates from a sample how many rows have more words than each of `LIMITS`. A row's
    `texts` are read as one."""
    step = len(texts[0]) // _SAMPLE_ROWS + 1
    words = sum(pc.count_substring_regex(cells[::step], _WORD).to_numpy() for cells in texts)
    return np.greater.outer(words, LIMITS).mean(axis=0) * len(texts[0])
