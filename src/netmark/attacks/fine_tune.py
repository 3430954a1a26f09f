"""Train the model further on the thief's samples.

The defaults are those of Lee et al.: Adam at a constant rate for 10 epochs, on half of the test set plus auxiliary
samples that the model itself labels. Options give REFIT, adversarial training, and smoothed, noisy or occluded data.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks.common.base import LEARNING_RATE, Attack, AttackOutput, Thief, answered, joined
from netmark.attacks.common.own_models import head_of
from netmark.core.errors import NotApplicable
from netmark.core.modality import modality_of
from netmark.core.samples import Samples, floats
from netmark.models.base import device_of, evaluating, tapped, weighted_layers
from netmark.training import Objective, Recipe, epochs, fit
from netmark.training.adversarial import ascended
from netmark.training.recipe import OptimiserName, Schedule

_FISHER_BATCHES, _FISHER_BATCH = 32, 16


class Anchor:
    """Elastic weight consolidation: the weights that matter to the task are held near their old values."""

    def __init__(self, thief: Thief, weight: float) -> None:
        self.weight, self.start = weight, _flat(thief.model).detach()
        self.importance = thief.once("fisher", lambda: _fisher(thief))

    def penalty(self, model: nn.Module) -> Tensor:
        return self.weight / 2 * (self.importance * (_flat(model) - self.start).square()).sum()


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in model.parameters()])


def _fisher(thief: Thief) -> Tensor:
    """Its diagonal. Under labels drawn from the model, samples' gradients are uncorrelated, so a batch's will do."""
    model = thief.copy().eval()
    total = torch.zeros_like(_flat(model).detach())
    for index in torch.randint(len(thief.own), (_FISHER_BATCHES, _FISHER_BATCH)):
        logits = model(floats(thief.own.inputs[index].to(device_of(model))))
        loss = F.cross_entropy(logits, logits.detach().softmax(1).multinomial(1)[:, 0], reduction="sum")
        gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        total += torch.cat([gradient.flatten() for gradient in gradients]).square()
    return total / (_FISHER_BATCHES * _FISHER_BATCH)


@dataclass
class Tuning(Objective):
    """`fine-tune`'s options of the same names. With all at zero, it is plain classification."""

    replayable = True

    label_noise: float
    occlusion: float
    adversarial: float
    feature_decay: float
    anchor: Anchor | None

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        if self.occlusion:
            inputs = modality_of(inputs.shape[1:]).occluded(inputs, self.occlusion)
        if self.adversarial:
            half = (len(inputs) + 1) // 2
            inputs = torch.cat([_attacked(model, inputs[:half], labels[:half], self.adversarial), inputs[half:]])
        with tapped(weighted_layers(model)[1:] if self.feature_decay else [], inputs=True) as features:
            logits = model(inputs)
        if self.label_noise:
            noisy = torch.rand(len(labels), device=labels.device) < self.label_noise
            labels = torch.where(noisy, torch.randint_like(labels, logits.shape[1]), labels)
        loss = self.task_loss(logits, labels)
        for feature in features.values():
            loss = loss + self.feature_decay * feature.abs().mean()
        return loss + self.anchor.penalty(model) if self.anchor else loss


class FrozenBody(Tuning):
    """Keeps batch statistics as fixed as the weights around them."""

    replayable = True

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        with evaluating(model):
            return super().loss(model, inputs, labels)


def _attacked(model: nn.Module, inputs: Tensor, labels: Tensor, radius: float) -> Tensor:
    """Two steps of projected gradient ascent from a random start."""
    moved = modality_of(inputs.shape[1:]).clipped(inputs + radius * (2 * torch.rand_like(inputs) - 1))
    for _ in range(2):
        moved = ascended(moved, lambda x: F.cross_entropy(model(x), labels), 0.75 * radius)
        moved = moved.clamp(inputs - radius, inputs + radius)
    return moved


_CURVE_POINTS = 5
_SWEEP_STEPS = 100
_USUAL_DEVIATION = 0.04
_HIGH_RATE = 0.01


class FineTune(Attack):
    name = "fine-tune"
    paper = "https://arxiv.org/abs/2106.10147"
    strength = LEARNING_RATE

    optimiser: OptimiserName = Field("adam", description="SGD has momentum 0.9 and weight decay 0.0005.")
    rate: float | None = Field(
        None, gt=0, description="By default that of Lee et al. for such samples, scaled to the model's weights."
    )
    epochs: int = Field(10, ge=1, description="Passes over the thief's samples.")
    schedule: Schedule = Field("constant", description="How the rate changes.")
    layers: Literal["all", "last"] = Field("all", description="Which layers train.")
    fresh_head: bool = Field(False, description="Reinitialise the last layer first.")
    with_aux: bool = Field(True, description="Add the auxiliary samples. Without them she trains on true labels alone.")
    queries: int | None = Field(None, ge=1, description="How many auxiliary samples to add. By default all.")
    sweep: bool = Field(
        False, description="Try a third of the rate, the rate and three times it, for 100 steps or more each."
    )
    smoothing: float = Field(0, ge=0, lt=1, description="Label smoothing.")
    label_noise: float = Field(0, ge=0, lt=1, description="The share of labels drawn at random in each step.")
    occlusion: float = Field(0, ge=0, le=1, description="Hide up to this share of each side behind a patch of noise.")
    adversarial: float = Field(0, ge=0, le=1, description="Move half of each batch this far against its labels.")
    consolidation: float = Field(0, ge=0, description="The weight of elastic weight consolidation, as in REFIT.")
    feature_decay: float = Field(0, ge=0, description="The weight of an L1 penalty on the layers' inputs.")

    @property
    def axis(self) -> str:  # type: ignore[override]
        return "learning rate" if self.sweep else "epoch"

    def samples(self, thief: Thief) -> Samples:
        return joined(thief.own, answered(thief, self.queries)) if self.with_aux else thief.own

    def recipe(self, thief: Thief) -> Recipe:
        decay = 5e-4 if self.optimiser == "sgd" else 0
        return Recipe(
            optimiser=self.optimiser,
            rate=self.level or self.rate or usual_rate(thief),
            epochs=self.epochs,
            schedule=self.schedule,
            weight_decay=decay,
            smoothing=self.smoothing,
        )

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        samples, recipe = self.samples(thief), self.recipe(thief)
        if self.sweep:
            for rate in self.levels(rates_around(recipe.rate)):
                model, objective = self._prepared(thief)
                fit(model, samples, recipe.but(rate=rate, min_steps=_SWEEP_STEPS), objective, "Fine-tuning")
                yield AttackOutput(model.requires_grad_(), rate)
            return
        model, objective = self._prepared(thief)
        every = -(-self.epochs // _CURVE_POINTS)
        for epoch in epochs(model, samples, recipe, objective, "Fine-tuning"):
            if epoch == self.epochs:
                yield AttackOutput(model.requires_grad_(), epoch, level=recipe.rate)
            elif epoch % every == 0:
                yield AttackOutput(model, epoch, offered=False, level=recipe.rate)

    def _prepared(self, thief: Thief) -> tuple[nn.Module, Tuning]:
        model = thief.copy()
        if self.fresh_head:
            head_of(model, thief).reset_parameters()
        if self.layers == "last":
            head = head_of(model.requires_grad_(False), thief).requires_grad_()
            if not [*head.parameters()]:
                raise NotApplicable("A backbone has no last layer to train. `transfer` gives it one.")
        anchor = Anchor(thief, self.consolidation) if self.consolidation else None
        objective = FrozenBody if self.layers == "last" else Tuning
        return model, objective(self.label_noise, self.occlusion, self.adversarial, self.feature_decay, anchor)


def rates_around(rate: float) -> list[float]:
    return [float(f"{factor * rate:.2g}") for factor in (1 / 3, 1, 3)]


def usual_rate(thief: Thief) -> float:
    """The modality's rate for such inputs.

    Batch norm hides the size of the weights, and Adam's steps ignore it, so a fixed rate would barely move a network
    with large weights and flatter its mark. There the rate grows with them.
    """
    rate, layers = thief.modality.fine_tuning_rate(thief.own.shape), weighted_layers(thief.model)
    if rate < _HIGH_RATE and layers and any(isinstance(module, nn.BatchNorm2d) for module in thief.model.modules()):
        deviation = float(torch.cat([layer.weight.detach().flatten() for layer in layers]).std())
        rate *= max(1.0, deviation / _USUAL_DEVIATION)
    return rate
