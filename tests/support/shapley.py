"""Shapley values, straight from their definition."""

import itertools
import math

import numpy as np


def by_definition(function, row, reference):
    """`function` gives a number for each row of a table, [rows, columns]."""
    count = len(row)
    subsets = [*itertools.product([False, True], repeat=count)]
    worth = dict(zip(subsets, function(np.where(subsets, row, reference)), strict=True))
    values = np.zeros(count)
    for subset, column in itertools.product(subsets, range(count)):
        if not subset[column]:
            gain = worth[*subset[:column], True, *subset[column + 1 :]] - worth[subset]
            orders = math.factorial(sum(subset)) * math.factorial(count - sum(subset) - 1)
            values[column] += gain * orders / math.factorial(count)
    return values
