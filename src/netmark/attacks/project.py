"""Turn a backbone's embeddings at random, and then keep fewer and fewer of their dimensions."""

from collections.abc import Iterator

import torch
from pydantic import Field

from netmark.attacks.common.base import Attack, AttackOutput, Strength, Thief
from netmark.attacks.common.own_models import landmarks_of
from netmark.models.views import Head


class Project(Attack):
    name = "project"
    outputs = "embeddings"
    axis = "share of dimensions"
    strength = Strength(axis, 1, 0.004, lambda share: share / 2)

    kept: float | None = Field(None, gt=0, le=1, description="Their share. 1 only turns them. By default a range.")

    def run(self, thief: Thief) -> Iterator[AttackOutput]:
        view = landmarks_of(thief.copy())
        turn = torch.linalg.qr(torch.randn(width := view.layer.in_features, width)).Q
        for share in self.levels([self.kept] if self.kept else [1, 0.5, 0.25]):
            projected = Head(view.model, width, count := max(2, round(share * width))).eval()
            projected.layer.load_state_dict({"weight": turn[:count], "bias": torch.zeros(count)})
            yield AttackOutput(view.over(projected), share)
