"""The exact test for a key that makes several independent choices, each of which earns the suspect some points."""

import math

import numpy as np
from numpy.typing import NDArray


def choice_tail(points: NDArray[np.int64], total: int) -> float:
    """log10 of the probability that one entry of each row, picked uniformly, adds up to at least `total`."""
    chances = np.zeros(1)  # the natural logarithm of the probability of each sum so far
    for row in points:
        grown = np.full(len(chances) + int(row.max()), -np.inf)
        for value, count in zip(*np.unique(row, return_counts=True), strict=True):
            place = slice(value, value + len(chances))
            grown[place] = np.logaddexp(grown[place], chances + math.log(count / len(row)))
        chances = grown
    return min(0.0, float(np.logaddexp.reduce(chances[total:])) / math.log(10))
