"""Measuring a suspect's tilt from its answers. Nothing here ever sees the key's signs or the marked model.

The answers are first fitted to references that owe nothing to the mark. One ridge Newton step then regresses what is
left on the carriers. Only each probe's likeliest classes take part, so the work does not grow with their number.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from netmark.core.suspect import DECLINED
from netmark.schemes.spreading.signs import unit

_RIDGE = 6.0
_NEVER = -1e4  # the logit of a class that is out of the question
_FEWEST = 8
_ROUNDS = 6


class Expectation(NamedTuple):
    """What is known of each probe beforehand."""

    likely: Tensor
    """Probes by a few classes."""
    references: Tensor
    """Probes by those classes by references: the unmarked model's calibrated logits first."""
    carriers: Tensor
    """Probes by carriers."""

    def at(self, rows: Tensor | slice) -> "Expectation":
        return Expectation(self.likely[rows].long(), self.references[rows].double(), self.carriers[rows].double())


def directions(known: Expectation, answers: Tensor, leads: Tensor, groups: Tensor) -> dict[str, Tensor]:
    """Unit vectors over classes and carriers: from the top labels, and from the leads if the suspect gives scores.

    `answers` and `groups` are as `Suspect.grouped` gives them.
    """
    offered = groups[known.likely.long()]
    meant = (offered == answers[:, None]) & (answers[:, None] != DECLINED)
    usable = meant.any(1) & ((offered != DECLINED) & ~meant).any(1)
    found = {"labels": torch.zeros(len(groups) * known.carriers.shape[1], dtype=torch.float64)}
    if usable.sum() >= _FEWEST:
        fit = _Fit(known.at(usable), meant[usable], offered[usable] == DECLINED, len(groups))
        found["labels"] = fit.from_labels()
    if (scored := usable & leads.isfinite()).sum() >= _FEWEST and leads[scored].std() > 0:
        fit = _Fit(known.at(scored), meant[scored], offered[scored] == DECLINED, len(groups))
        found["scores"] = fit.from_leads(leads[scored].double())
    return found


class _Fit:
    def __init__(self, known: Expectation, meant: Tensor, lacking: Tensor, classes: int) -> None:
        self.likely, self.references, self.meant, self.classes = known.likely, known.references, meant, classes
        self.carriers, self.barred = known.carriers - known.carriers.mean(0), _NEVER * lacking

    def from_labels(self) -> Tensor:
        """The suspect is taken to follow a mix of the references, with class biases of its own."""
        mix, bias = self.references.new_zeros(self.references.shape[2]), self.references.new_zeros(self.classes)

        def chances() -> tuple[Tensor, Tensor]:
            logits = self.references @ mix + bias[self.likely] + self.barred
            return logits.softmax(1), (logits + _NEVER * ~self.meant).softmax(1)

        for _ in range(_ROUNDS):
            expected, chosen = chances()
            rows = self.references - (expected[..., None] * self.references).sum(1, keepdim=True)
            information = torch.einsum("nt,ntr,nts->rs", expected, rows, rows) + torch.eye(len(mix))
            mix = mix + torch.linalg.solve(information, torch.einsum("nt,ntr->r", chosen - expected, rows))
            expected, chosen = chances()
            bias = bias + ((self._by_class(chosen) + 1) / (self._by_class(expected) + 1)).log()
        expected, chosen = chances()
        return self._step(
            chosen - expected,
            expected * (1 - expected),
            lambda moved: expected * (moved - (expected * moved).sum(1, keepdim=True)),
        )

    def from_leads(self, leads: Tensor) -> Tensor:
        """A lead is the answer's logit less the runner-up's, and the reference says which class that may be."""
        logits = 1.5 * self.references[..., 0] + self.barred
        contrast = (logits + _NEVER * ~self.meant).softmax(1) - (logits + _NEVER * self.meant).softmax(1)
        rows, left = torch.einsum("nt,ntr->nr", contrast, self.references), leads.clamp(max=leads.quantile(0.98))
        gram, weights = rows.T @ rows + torch.eye(rows.shape[1]), self._by_class(contrast.square()) + 1
        for _ in range(_ROUNDS):
            left = left - rows @ torch.linalg.solve(gram, rows.T @ left)
            left = left - 0.6 * (contrast * (self._by_class(contrast * left[:, None]) / weights)[self.likely]).sum(1)
        left = left.clamp(-(limit := 2.5 * float(left.std())), limit)
        return self._step(
            contrast * left[:, None], contrast.square(), lambda moved: contrast * (contrast * moved).sum(1, True)
        )

    def _by_class(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.classes).index_add_(0, self.likely.flatten(), values.flatten())

    def _step(self, surplus: Tensor, variance: Tensor, curvature: Callable[[Tensor], Tensor]) -> Tensor:
        """Solves by conjugate gradients. `curvature` takes a change of the probes' logits to one of their `surplus`."""

        def gathered(values: Tensor) -> Tensor:
            total = values.new_zeros(self.classes, self.carriers.shape[1])
            for classes, column in zip(self.likely.T, values.T, strict=True):
                total.index_add_(0, classes, column[:, None] * self.carriers)
            return total

        ridge = _RIDGE * (variance.sum(1) @ self.carriers.square()).mean() / self.classes
        residual = search = gathered(surplus)
        solution, size = torch.zeros_like(residual), residual.square().sum()
        for _ in range(_ROUNDS):
            moved = torch.stack([(search[classes] * self.carriers).sum(1) for classes in self.likely.T], 1)
            pushed = gathered(curvature(moved)) + ridge * search
            step = size / ((search * pushed).sum() + 1e-30)
            solution, residual, before = solution + step * search, residual - step * pushed, size
            search = residual + (size := residual.square().sum()) / (before + 1e-30) * search
        return unit(solution.flatten())
