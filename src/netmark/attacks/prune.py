"""Zero the smallest weights, at rates from 10% to 90%.

Only the weights of convolutions and linear layers are pruned: biases and normalisation are left alone.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import Field

from netmark.attacks._base import Attack, Loot, Thief
from netmark.errors import NotApplicable
from netmark.model import weighted_layers


class Pruning(Attack):
    axis = "pruning rate"
    tolerance = 3.5

    rate: float | None = Field(None, gt=0, lt=1, description="One share to prune. By default a range is tried.")
    step: float = Field(0.1, ge=0.01, le=0.9, description="The gap between the rates tried, which go up to 0.9.")

    def rates(self) -> list[float]:
        return [self.rate] if self.rate else [round(n * self.step, 6) for n in range(1, int(0.9001 / self.step) + 1)]


class Prune(Pruning):
    name = "prune"

    scope: Literal["global", "layer"] = Field("global", description="Rank all weights together, or each layer's apart.")

    def run(self, thief: Thief) -> Iterator[Loot]:
        model = thief.copy()
        weights = [layer.weight.detach() for layer in weighted_layers(model)]
        if not weights:
            raise NotApplicable("The model has no convolution or linear layer to prune.")
        groups = [weights] if self.scope == "global" else [[weight] for weight in weights]
        for rate in self.rates():
            for group in groups:
                sizes = torch.cat([weight.abs().flatten() for weight in group])
                cut = sizes.kthvalue(max(1, round(rate * len(sizes)))).values
                for weight in group:
                    weight.masked_fill_(weight.abs() <= cut, 0)
            yield Loot(model, rate)
