"""Means over seeds, with their intervals."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
"""The 97.5% points of Student's t, from one degree of freedom up."""


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half the width of the 95% interval. None for one seed."""
    seeds: int

    def text(self, digits: int) -> str:
        margin = "" if self.margin is None else f"\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}{self.margin:.{digits}f}"
        return f"{self.mean:z.{digits}f}{margin}".replace("-", "\N{MINUS SIGN}")


def estimate(values: Iterable[float | None]) -> Estimate | None:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return Estimate(known[0], None, 1) if known else None
    free = len(known) - 1
    student = _STUDENT[free - 1] if free <= len(_STUDENT) else 1.96 + 2.372 / free + 2.823 / free**2 + 2.556 / free**3
    return Estimate(statistics.fmean(known), student * statistics.stdev(known) / math.sqrt(len(known)), len(known))


def over(items: Iterable[T], measure: Callable[[T], float | None], digits: int = 1) -> str:
    return found.text(digits) if (found := estimate(map(measure, items))) else "n/a"
