"""Cut the neurons that guessed triggers excite most, in the fully connected layers."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from netmark.attacks._base import Loot, Thief
from netmark.attacks._reconstruction import Adaptive
from netmark.attacks.prune import Pruning
from netmark.errors import NotApplicable
from netmark.model import inputs_of, layers_in_order


class AdaptivePrune(Adaptive, Pruning):
    name = "adaptive-prune"

    def run(self, thief: Thief) -> Iterator[Loot]:
        model = thief.copy()
        layers = [layer for layer in layers_in_order(model, thief.own.pixels) if isinstance(layer, nn.Linear)]
        if not layers:
            raise NotApplicable("The model has no fully connected layer.")

        def activity(layer: nn.Module, pixels: Tensor) -> Tensor:
            return inputs_of(model, layer, pixels, lambda seen: seen.flatten(0, -2).abs().sum(0, keepdim=True)).sum(0)

        triggers, ordinary = self.guesses(thief).triggers.pixels, thief.own.pixels
        orders = []
        for layer in layers:
            excited, usual = activity(layer, triggers) / len(triggers), activity(layer, ordinary) / len(ordinary)
            orders.append(((excited - usual) / (usual + 0.1 * usual.mean())).argsort(descending=True))
        for rate in self.rates():
            with torch.no_grad():
                for layer, order in zip(layers, orders, strict=True):
                    layer.weight[:, order[: round(rate * len(order))]] = 0
            yield Loot(model, rate)
