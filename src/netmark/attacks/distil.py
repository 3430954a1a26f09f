"""Train another backbone to give the marked one's embeddings, on the thief's auxiliary samples."""

from collections.abc import Iterator

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from netmark.attacks.common.base import Attack, AttackOutput, Thief, asked
from netmark.attacks.common.own_models import landmarks_of
from netmark.core.errors import NetmarkError
from netmark.core.samples import Samples, describe
from netmark.models.base import device_of, reinitialised, run, spec_of
from netmark.models.description import Description
from netmark.models.formats import as_model
from netmark.models.views import Head, outputs_of
from netmark.schemes.spreading.survey import Ridge
from netmark.training import Objective, Recipe, fit


class Matching(Objective):
    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.mse_loss(model(inputs).float(), labels)


class Distil(Attack):
    name = "distil"
    kind = "extraction"
    outputs = "embeddings"

    start: str | None = Field(None, description="A public backbone to start from. By default she starts from scratch.")
    queries: int | None = Field(None, ge=1, description="Her query budget. By default, every auxiliary sample.")
    epochs: float = Field(3, gt=0, description="Passes over those samples.")
    rate: float | None = Field(None, gt=0, description="Of Adam. By default 0.0001 from a backbone, or else 0.001.")

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        view, inputs = landmarks_of(thief.model), asked(thief, self.queries)
        wanted = run(view.model, inputs).float()
        wanted = (wanted - wanted.mean(0)) / wanted.var(0).mean().sqrt()
        body = self._backbone(thief) if self.start else reinitialised(view.model)
        own = run(body, inputs[:2000]).float()
        student = Head(body.requires_grad_(), own.shape[1], wanted.shape[1])
        fitted = Ridge(own).solved(wanted[: len(own)], 1e-3)
        student.layer.load_state_dict({"weight": fitted[:-1].T, "bias": fitted[-1]})
        recipe = Recipe(
            optimiser="adam", rate=self.rate or (1e-4 if self.start else 1e-3), batch=64, epochs=self.epochs
        )
        fit(student, Samples(inputs, wanted), recipe, Matching(), "Distilling")
        yield AttackOutput(view.over(student), details={"queries": len(inputs)})

    def _backbone(self, thief: Thief) -> nn.Module:
        """One for pictures is fed as the marked one is."""
        like = spec_of(thief.model)
        fed = Description.of(like).model_dump(include={"size", "mean", "std"}) if like and like.shape[2:] else None
        body = as_model(self.start or "", fed).to(device_of(thief.model))
        if outputs_of(body) != "embeddings" or ((spec := spec_of(body)) and spec.shape != thief.own.shape):
            raise NetmarkError(f"{self.start} is no backbone for inputs of shape {describe(thief.own.shape)}.")
        return body
