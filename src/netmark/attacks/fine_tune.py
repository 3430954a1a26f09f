"""Train the model further on the thief's images.

The defaults are those of Lee et al.: Adam at a constant rate for 10 epochs, on half of the test set plus auxiliary
images that the model itself labels.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks._base import Attack, Loot, Thief
from netmark.attacks._data import answered, joined
from netmark.data import Images
from netmark.errors import NotApplicable
from netmark.model import evaluating, layers_in_order, weighted_layers
from netmark.training import Objective, Recipe, epochs
from netmark.training.recipe import OptimiserName, Schedule

_CURVE_POINTS = 5
_USUAL_DEVIATION = 0.04


class FineTune(Attack):
    name = "fine-tune"
    axis = "epoch"

    optimiser: OptimiserName = Field("adam", description="SGD has momentum 0.9 and weight decay 0.0005.")
    rate: float | None = Field(
        None, gt=0, description="By default that of Lee et al. for such images, scaled to the model's weights."
    )
    epochs: int = Field(10, ge=1, description="Passes over the thief's images.")
    schedule: Schedule = Field("constant", description="How the rate changes.")
    layers: Literal["all", "last"] = Field("all", description="Which layers train.")
    fresh_head: bool = Field(False, description="Reinitialise the last layer first.")
    with_aux: bool = Field(True, description="Add the auxiliary images. Without them she trains on true labels alone.")

    def images(self, thief: Thief) -> Images:
        return joined(thief.own, answered(thief)) if self.with_aux else thief.own

    def recipe(self, thief: Thief) -> Recipe:
        decay = 5e-4 if self.optimiser == "sgd" else 0
        return Recipe(
            optimiser=self.optimiser,
            rate=self.rate or usual_rate(thief),
            epochs=self.epochs,
            schedule=self.schedule,
            weight_decay=decay,
        )

    def run(self, thief: Thief) -> Iterator[Loot]:
        model, objective = thief.copy(), Objective()
        if self.fresh_head or self.layers == "last":
            head = layers_in_order(model, thief.own.pixels)[-1:]
            if not head:
                raise NotApplicable("The model has no convolution or linear layer to serve as its last.")
            if self.fresh_head:
                head[0].reset_parameters()
            if self.layers == "last":
                model.requires_grad_(False)
                head[0].requires_grad_()
                objective = FrozenBody()
        every = -(-self.epochs // _CURVE_POINTS)
        for epoch in epochs(model, self.images(thief), self.recipe(thief), objective, "Fine-tuning"):
            if epoch == self.epochs:
                yield Loot(model.requires_grad_(), epoch)
            elif epoch % every == 0:
                yield Loot(model, epoch, offered=False)


def usual_rate(thief: Thief) -> float:
    """The paper's rate for small grey images, for those up to 32 pixels, or for larger ones.

    Batch norm hides the size of the weights, and Adam's steps ignore it, so a fixed rate would barely move a network
    with large weights and flatter its mark. There the rate grows with them.
    """
    channels, *size = thief.own.shape
    if channels == 1 and max(size) <= 32:
        return 0.01
    rate, layers = 5e-4 if max(size) <= 32 else 1e-4, weighted_layers(thief.model)
    if layers and any(isinstance(module, nn.BatchNorm2d) for module in thief.model.modules()):
        deviation = float(torch.cat([layer.weight.detach().flatten() for layer in layers]).std())
        rate *= max(1.0, deviation / _USUAL_DEVIATION)
    return rate


class FrozenBody(Objective):
    """Keeps batch statistics as fixed as the weights around them."""

    def loss(self, model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
        with evaluating(model):
            return super().loss(model, pixels, labels)
