"""Cut the neurons that guessed triggers excite most, in the fully connected layers.

The neurons that remain take over what the cut ones did on ordinary images, by least squares, which lets the thief cut
deeper than Lee et al. could.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from netmark.attacks._base import Loot, Thief
from netmark.attacks._reconstruction import Adaptive
from netmark.attacks.prune import Pruning
from netmark.errors import NotApplicable
from netmark.model import inputs_of, layers_in_order

_MOST_HEIRS = 2048


class AdaptivePrune(Adaptive, Pruning):
    name = "adaptive-prune"

    def run(self, thief: Thief) -> Iterator[Loot]:
        layers = [layer for layer in layers_in_order(thief.model, thief.own.pixels) if isinstance(layer, nn.Linear)]
        if not layers:
            raise NotApplicable("The model has no fully connected layer.")

        def seen(layer: nn.Module, pixels: Tensor) -> Tensor:
            """One row for each image. A transformer's tokens are averaged."""
            return inputs_of(thief.model, layer, pixels, lambda x: x.reshape(len(x), -1, x.shape[-1]).mean(1))

        triggers, orders, ordinary = self.guesses(thief).triggers, [], []
        for layer in layers:
            usual, excited = seen(layer, thief.own.pixels[:5000]), seen(layer, triggers.pixels).abs()
            # Only one class's guesses may be near the real triggers, so each neuron answers for its worst class.
            peak = torch.stack([excited[triggers.labels == label].mean(0) for label in triggers.labels.unique()]).amax(
                0
            )
            size = usual.square().mean(0).sqrt()
            orders.append(((peak - usual.abs().mean(0)) / (size + 0.02 * size.mean())).argsort(descending=True))
            ordinary.append(usual)
        for rate in self.rates():
            model = thief.copy()
            twins = dict(zip(thief.model.modules(), model.modules(), strict=True))
            for layer, order, usual in zip(layers, orders, ordinary, strict=True):
                count = min(round(rate * len(order)), len(order) - 1)
                _cut(twins[layer], order[:count], order[count:][-_MOST_HEIRS:], usual)
            yield Loot(model, rate)


@torch.no_grad()
def _cut(layer: Any, cut: Tensor, heirs: Tensor, usual: Tensor) -> None:
    mean = usual.mean(0) * (layer.bias is not None)
    kept, lost = (usual - mean)[:, heirs], (usual - mean)[:, cut]
    ridge = (0.01 * len(usual) * usual.var() + 1e-9) * torch.eye(len(heirs))
    handed = layer.weight[:, cut].cpu() @ torch.linalg.solve(kept.T @ kept + ridge, kept.T @ lost).T
    if layer.bias is not None:
        layer.bias += (layer.weight[:, cut].cpu() @ mean[cut] - handed @ mean[heirs]).to(layer.bias)
    layer.weight[:, heirs] += handed.to(layer.weight)
    layer.weight[:, cut] = 0
