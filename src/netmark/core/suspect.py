"""What can be asked of a model under test, and counting its hits.

A suspect may decline some probes, or lack or merge some classes. Its answers and its groups of classes owe nothing to
the key's labels. So given them, and given which labels fell on a class that it has, each such label is still uniform
over those classes, and independent of the others.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from netmark.core import stats
from netmark.core.errors import Inconclusive

DECLINED = -1
"""In place of a class, for an answer that names none of the key's."""


class Suspect(ABC):
    queries = 0
    """How many samples it has been shown."""
    foreign = 0
    """How many of its answers named a class that the key lacks. They are `DECLINED`, like those that named none."""
    takes_floats = True
    """Whether values outside the stored range reach the model unchanged."""
    module: nn.Module | None = None
    """Its weights, where the verifier has them."""
    groups: Tensor | None = None
    """Set where it merges or lacks classes: see `grouped`. The last entry is for `DECLINED`."""

    def grouped(self, classes: Tensor) -> Tensor:
        """One number for all classes that the suspect cannot tell apart, and `DECLINED` for those that it lacks."""
        return classes if self.groups is None else self.groups[classes]

    def labels(self, inputs: Tensor) -> Tensor:
        """The top label for each sample, as an index into the key's classes, or `DECLINED`.

        Raises `Inconclusive` on any failure.
        """
        self.queries += len(inputs)
        return self.answer(inputs)

    def scored(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`labels`, and by how many logits each leads the next. That is NaN where the suspect gives no scores."""
        return self.labels(inputs), torch.full((len(inputs),), torch.nan)

    def kinds(self, inputs: Tensor) -> Tensor:
        """A number for each answer, which says only which answers are the same. It needs no class of the key's."""
        return self.labels(inputs) - DECLINED

    @abstractmethod
    def answer(self, inputs: Tensor) -> Tensor:
        """`inputs` are as their modality stores them, or floats where `takes_floats`."""


class Tally(NamedTuple):
    hits: Tensor
    counted: Tensor
    """Which probes were answered, and have a label that the suspect could give."""
    groups: Tensor
    """Of the answers."""

    @classmethod
    def of(cls, suspect: Suspect, answers: Tensor, labels: Tensor) -> "Tally":
        given, wanted = suspect.grouped(answers), suspect.grouped(labels)
        counted = (given != DECLINED) & (wanted != DECLINED)
        return cls((answers == labels) | (counted & (given == wanted)), counted, given)

    @property
    def score(self) -> int:
        return int((self.hits & self.counted).sum())

    def chances(self, suspect: Suspect, classes: int, excluded: Tensor | None = None) -> Tensor:
        """At most the chance that each counted answer is a hit, if labels are uniform over all but the `excluded`."""
        groups = suspect.grouped(torch.arange(classes))
        sizes = torch.bincount(groups + 1)[1:]
        matching, possible = sizes[self.groups[self.counted]].double(), sizes.sum().double()
        if excluded is not None:
            barred = groups[excluded[self.counted]]
            matching = (matching - (barred == self.groups[self.counted]).double()).clamp(min=1)
            possible = possible - (barred != DECLINED).double()
        return (matching / possible).clamp(max=1)


def require_enough(suspect: Suspect, counted: Tensor, chances: Tensor, alpha: float) -> None:
    """`chances` multiply to the p-value of a perfect score."""
    whole = bool(counted.all()) and suspect.groups is None
    if not (whole or stats.reaches(float(chances.log10().sum()), alpha)):
        raise too_few(int(counted.sum()), len(counted))


def too_few(answered: int, asked: int) -> Inconclusive:
    return Inconclusive(
        f"Only {answered:,} of {asked:,} probes got an answer that can be judged, and those say too little to decide. "
        "The suspect declines the others, or lacks or merges too many classes."
    )
