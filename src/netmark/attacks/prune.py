"""Zero the smallest weights, at rates from 10% to 90%.

Only the weights of convolutions and linear layers are pruned: biases and normalisation are left alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks._base import Attack, Loot, Thief
from netmark.errors import NotApplicable
from netmark.model import batch_size, run, tapped, weighted_layers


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

    recalibrate: bool = Field(
        False, description="Afterwards, rescale each neuron to its old mean and deviation on her images."
    )

    def run(self, thief: Thief) -> Iterator[Loot]:
        if not weighted_layers(thief.model):
            raise NotApplicable("The model has no convolution or linear layer to prune.")
        sample = thief.own.pixels[: batch_size(thief.own.pixels)]
        for rate in self.rates():
            model = thief.copy()
            weights = [layer.weight.detach() for layer in weighted_layers(model)]
            for group in [weights] if self.scope == "global" else [[weight] for weight in weights]:
                sizes = torch.cat([weight.abs().flatten() for weight in group])
                cut = sizes.kthvalue(max(1, round(rate * len(sizes)))).values
                for weight in group:
                    weight.masked_fill_(weight.abs() <= cut, 0)
            if self.recalibrate:
                _recalibrate(model, thief.model, sample)
            yield Loot(model, rate)


def _recalibrate(model: nn.Module, original: nn.Module, pixels: Tensor) -> None:
    """In one pass, so that each layer is corrected for what its corrected inputs give. Zeros stay zero."""

    def neurons(layer: nn.Module, output: Tensor) -> Tensor:
        return output if isinstance(layer, nn.Linear) else output.movedim(1, -1)

    def correct(layer: Any, inputs: Any, output: Tensor) -> None:
        deviation, mean = torch.std_mean(neurons(layer, output).flatten(0, -2), 0)
        twin = twins[layer]
        old_deviation, old_mean = torch.std_mean(neurons(twin, before[twin]).flatten(0, -2), 0)
        gain = (old_deviation / deviation).nan_to_num(1).clamp(0.1, 10)
        layer.weight.movedim(0, -1).mul_(gain)
        layer.bias.sub_(mean).mul_(gain).add_(old_mean)
        neurons(layer, output).sub_(mean).mul_(gain).add_(old_mean)

    twins = {
        layer: twin
        for layer, twin in zip(model.modules(), original.modules(), strict=True)
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d) and layer.bias is not None
    }
    with tapped([*twins.values()]) as before:
        run(original, pixels)
    with ExitStack() as hooks:
        for layer in twins:
            hooks.enter_context(layer.register_forward_hook(correct))
        run(model, pixels)
