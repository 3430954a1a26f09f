"""The tilt as a change of logits, its size for a budget, and writing it into a linear head in closed form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from netmark.models.stages import LinearHead, centred
from netmark.schemes.common.fidelity import Cost, Fidelity
from netmark.schemes.spreading.survey import Ridge, with_ones

SPENT = 0.8
"""Of the budget. The rest is for the difference between the expected cost and the true one."""

_STRONGEST = 32.0  # calibrated logits
_BISECTIONS = 13
_GENTLER = 0.8
_TELLING = 0.1  # the trust of about 900 unseen samples, on which the loss itself must stay within the budget


class Tilt(NamedTuple):
    """Class c gains `(carriers - centres[c]) @ weights[c]`, which is 0 on average where that class is in doubt."""

    reader: Tensor
    """From features and a constant to carriers, and then to the constant 1."""
    centres: Tensor

    @classmethod
    def fit(cls, ridge: Ridge, carriers: Tensor, chances: Tensor) -> Self:
        doubt = chances * (1 - chances)
        return cls(ridge.solved(with_ones(carriers), 1e-4), doubt.T @ carriers / (doubt.sum(0)[:, None] + 1))

    def change(self, weights: Tensor) -> Tensor:
        """From features and a constant to logits, of about unit deviation. `weights` are signs, or a mix of signs."""
        weights = weights.float().view_as(self.centres) / self.centres.shape[1] ** 0.5
        return self.reader @ torch.cat([weights.T, -(self.centres * weights).sum(1)[None]])


def expected_cost(chances: Tensor, logits: Tensor) -> float:
    """In points, of answering by these logits, if the unmarked model's calibrated `chances` are the truth."""
    return 100 * float(chances.amax(1).mean() - chances.gather(1, logits.argmax(1, keepdim=True)).mean())


def strongest(cost: Callable[[float], float], points: float) -> float:
    low, high = 0.0, _STRONGEST
    for _ in range(_BISECTIONS):
        low, high = (low, middle) if cost(middle := (low + high) / 2) > points else (middle, high)
    return low


@dataclass(frozen=True)
class HeadFit:
    """All that is needed to give a head any tilt, and to know its cost, without running the backbone again."""

    tilt: Tilt
    restoring: Tensor
    """The change of the head that best gives the unmarked model's logits back."""
    fidelity: Fidelity
    checked: Tensor
    """The features of the fidelity's samples, with a constant."""
    before: Tensor
    """Their logits, once restored."""

    @classmethod
    def of(
        cls, head: LinearHead, features: Tensor, logits: Tensor, carriers: Tensor, fidelity: Fidelity, checked: Tensor
    ) -> Self:
        """`logits` and `carriers` are the unmarked model's, on the inputs that now have these `features`."""
        ridge = Ridge(features, head.has_bias)
        restoring = ridge.solved(centred(logits - head.logits(features)), 1e-2)
        tilt = Tilt.fit(ridge, carriers, (fidelity.scale * logits).softmax(1))
        return cls(tilt, restoring, fidelity, with_ones(checked), head.logits(checked) + with_ones(checked) @ restoring)

    def harm(self) -> float:
        """The expected cost of all that is not the tilt."""
        return expected_cost(self.fidelity.chances, self.before[: len(self.fidelity.samples)])

    def change(self, weights: Tensor, budget: float, classes: tuple[str, ...]) -> tuple[Tensor, Cost]:
        """The change of the head with the strongest such tilt that the budget allows, and what that costs."""
        fidelity, change = self.fidelity, self.tilt.change(weights) / self.fidelity.scale
        leaning, count = self.checked @ change, len(fidelity.samples)

        def measured(strength: float) -> Cost:
            return fidelity.cost_of((self.before + strength * leaning).argmax(1))

        def cost(strength: float) -> float:
            """The opposite tilt costs as much, and halves the noise. Labels can show that these signs cost more."""
            both = (self.before[:count] + side * leaning[:count] for side in (strength, -strength))
            expected = sum(expected_cost(fidelity.chances, logits) for logits in both) / 2
            return max(expected, expected + fidelity.trust * (measured(strength).points - expected))

        strength = strongest(cost, SPENT * budget)
        most = budget if fidelity.trust > _TELLING else math.inf
        while (
            (found := measured(strength)).excess(SPENT * budget, classes) or found.points > most
        ) and strength > 0.01:
            strength *= _GENTLER
        return self.restoring + strength * change, found
