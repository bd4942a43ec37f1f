"""Screens, by which a query tells a site's gate how many people are in each cell of an upload."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Screened(NamedTuple):
    """A site's value of an upload that has cells, such as one for each class.

    Attributes:
        people_by_cell: How many of the site's people are in each cell.
        without: Takes the gate's mark for each cell, and returns the value without those cells.
    """

    people_by_cell: np.ndarray
    without: Callable[[np.ndarray], Any]


# Takes three lists with an entry for each of a site's clients: its value, its `usage`, and the
# person of each of its rows.
Screen = Callable[[list[Any], list[Any], list[np.ndarray]], Screened]
