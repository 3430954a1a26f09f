"""Train a new model on the marked model's answers.

By default she is the thief of Lee et al.: half of the test set with its true labels, plus auxiliary samples that the
marked model labels. Give samples of the task itself as auxiliary data to steal with in-domain queries. Options give
distillation, Knockoff Nets, smooth retraining and transfer learning.
"""

from collections.abc import Iterator
from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from netmark.attacks.common.base import Attack, AttackOutput, Thief, asked, joined
from netmark.attacks.common.own_models import pretrained, transplanted
from netmark.core.samples import Samples
from netmark.models.base import device_of, reinitialised, run
from netmark.models.building import create
from netmark.models.guards import bare
from netmark.training import fit
from netmark.training.tuning import recipe_for


class Steal(Attack):
    name = "steal"
    paper = "https://arxiv.org/abs/2106.10147"
    kind = "extraction"

    answers: Literal["labels", "scores"] = Field("labels", description="What the marked model tells her.")
    queries: int | None = Field(None, ge=1, description="Her query budget. By default, every auxiliary sample.")
    arch: str | None = Field(None, description="Her architecture, or pretrained:NAME. By default the marked model's.")
    epochs: float | None = Field(
        None, gt=0, description="By default her architecture's recipe, but up to 20 on few samples."
    )
    rate: float | None = Field(None, gt=0, description="Her learning rate. By default that of the recipe.")
    own: bool = Field(True, description="Add her share of the test set. Without it she has only the answers.")
    relabel: bool = Field(False, description="Her own samples take the model's answers too, in place of their labels.")
    temperature: float = Field(1, ge=0.01, le=100, description="Softens the scores, as in distillation.")
    views: int = Field(1, ge=1, le=64, description="Average the answers to this many shifted copies of each sample.")
    pretrain: int = Field(0, ge=0, le=10**6, description="Steps of a task without labels on auxiliary data, first.")
    start: str | None = Field(None, description="A model file of another task, to start from with a fresh head.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.temperature != 1 and self.answers != "scores":
            raise ValueError("temperature needs answers=scores")
        if self.start and (self.arch or self.pretrain):
            raise ValueError("start brings its own architecture and weights, so leave out arch and pretrain")
        return self

    def samples(self, thief: Thief) -> Samples:
        answered = self._answered(thief, asked(thief, self.queries))
        if not self.own:
            return answered
        return joined(self._answered(thief, thief.own.inputs) if self.relabel else thief.own, answered)

    def _answered(self, thief: Thief, inputs: Tensor) -> Samples:
        def view(batch: Tensor, shift: int) -> Tensor:
            logits = thief.model(thief.modality.augmented(batch, shift, flip=bool(shift) and thief.mirrors))
            if self.answers == "scores":
                return (logits / self.temperature).softmax(1)
            return F.one_hot(logits.argmax(1), logits.shape[1]).float()

        shifts = [0] + [max(1, thief.modality.extent(thief.own.shape) // 16)] * (self.views - 1)
        shares = run(thief.model, inputs, lambda batch: torch.stack([view(batch, shift) for shift in shifts]).mean(0))
        return Samples(inputs, shares.argmax(1) if self.answers == "labels" and self.views == 1 else shares)

    def _student(self, thief: Thief) -> nn.Module:
        if self.start:
            return transplanted(self.start, thief).to(device_of(thief.model))
        model = create(self.arch, thief.data) if self.arch else reinitialised(bare(thief.model))
        model = model.to(device_of(thief.model))
        return pretrained(model, thief, self.pretrain) if self.pretrain else model

    def stolen(self, thief: Thief) -> nn.Module:
        """The extracted model. Attacks that start from it share it, so copy it before changing it."""

        def extract() -> nn.Module:
            model, samples = self._student(thief), self.samples(thief)
            recipe = recipe_for(model, thief.data, start=self.arch)
            recipe = recipe.but(smoothing=0, rate=self.rate or recipe.rate)
            at_least = min(200_000 // recipe.batch, 20 * recipe.steps_per_epoch(len(samples)))
            recipe = recipe.but(epochs=self.epochs, min_steps=0) if self.epochs else recipe.but(min_steps=at_least)
            return fit(model, samples, recipe, title="Stealing")

        return thief.once((self.name, self.model_dump_json(exclude_defaults=True)), extract)

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        samples = min(self.queries or len(thief.aux), len(thief.aux)) + (self.own and self.relabel) * len(thief.own)
        yield AttackOutput(self.stolen(thief), details={"queries": samples * self.views})
