"""Winning back the accuracy that an attack cost."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks.common.base import Attack, Thief
from netmark.attacks.fine_tune import rates_around, usual_rate
from netmark.core.errors import NotApplicable
from netmark.core.samples import Samples
from netmark.models.base import Weighted, batch_size, run, tapped, weighted_layers
from netmark.training import Objective, Recipe, fit
from netmark.training.tuning import recipe_for

_HIGHEST_RATE = 3e-3


class Repairing(Attack):
    """An attack that ends with a short training on her labelled samples."""

    repair: int = Field(200, ge=0, le=10**6, description="Steps of training on her labelled samples afterwards.")
    repair_rate: float | None = Field(
        None, gt=0, description="Their peak rate, with Adam. By default that of `fine-tune`, but at most 0.003."
    )

    def recipe(self, thief: Thief) -> Recipe:
        """She has few samples, so she augments them as the architecture's own recipe does."""
        usual, rate = recipe_for(thief.model, thief.data), self.repair_rate or min(usual_rate(thief), _HIGHEST_RATE)
        return Recipe(optimiser="adam", rate=rate, shift=usual.shift, flip=usual.flip).lasting(self.repair)

    def repaired(
        self, thief: Thief, model: nn.Module, samples: Samples | None = None, objective: Objective | None = None
    ) -> nn.Module:
        return fit(model, samples or thief.own, self.recipe(thief), objective, "Repairing") if self.repair else model

    def unlearnt(self, thief: Thief, samples: Samples) -> Iterator[tuple[nn.Module, float]]:
        """Copies of the model trained on `images` at a low, a middling and a high rate, unless she named one."""
        usual = self.recipe(thief).rate
        for rate in self.levels([usual] if self.repair_rate else rates_around(usual)):
            yield self.but(repair_rate=rate).repaired(thief, thief.copy(), samples), rate


class KeepingZeros(Objective):
    """Weights that are zero get no gradient, so Adam leaves them pruned."""

    replayable = True

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in weighted_layers(model):
                hooks.enter_context(layer.weight.register_hook((layer.weight != 0).mul))
            yield


def layers_to_change(model: nn.Module) -> list[Weighted]:
    if not (layers := weighted_layers(model)):
        raise NotApplicable("The model has no convolution or linear layer.")
    return layers


def recalibrate(model: nn.Module, thief: Thief) -> None:
    """Rescale each neuron of a changed copy to its old mean and deviation. Zeros stay zero.

    It takes one pass, so that each layer is corrected for what its corrected inputs give.
    """
    original, inputs = thief.model, thief.own.inputs[: batch_size(thief.own.inputs)]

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
        if isinstance(layer, Weighted | nn.BatchNorm1d | nn.BatchNorm2d) and layer.bias is not None
    }
    with tapped([*twins.values()]) as before:
        run(original, inputs)
    with ExitStack() as hooks:
        for layer in twins:
            hooks.enter_context(layer.register_forward_hook(correct))
        run(model, inputs)
