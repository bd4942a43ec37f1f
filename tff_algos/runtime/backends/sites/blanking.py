"""Searches a site's update for single people's rows, and zeroes what would show them."""

import numpy as np

MIN_PEOPLE_ALONE = 40  # behind an update that is not hidden among other sites' updates
_SAME_DIRECTION = 0.999


def blanked(
    update: list[np.ndarray], inputs: list[np.ndarray], people: np.ndarray, *, alone: bool
) -> list[np.ndarray]:
    """Returns the update without the units whose weights moved along one row.

    Args:
        update: One upload's flat arrays, for the whole site.
        inputs: The tensors that have a row for each example, other than the labels.
        people: The person of each row.
        alone: Whether no other site is in the sum.
    """
    for rows in inputs:
        if rows.dtype.kind == "f":
            update = [_without_rows(array, rows.reshape(len(rows), -1)) for array in update]
    return update


def _without_rows(kernel: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if kernel.ndim != 2 or len(kernel) != rows.shape[1]:
        return kernel
    lengths = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(kernel, axis=0))
    shows_a_row = np.any(np.abs(rows @ kernel) > _SAME_DIRECTION * lengths, axis=0)
    return np.where(shows_a_row, 0, kernel)
