"""Training a backbone to carry the twins, while it keeps its features on all other inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core.samples import floats
from netmark.models.base import evaluating
from netmark.models.stages import Anatomy, Stage
from netmark.schemes.spreading.plan import TRIGGERS_IN_A_BATCH
from netmark.schemes.spreading.survey import with_ones
from netmark.training import Objective

_TWINS = 0.2  # the weight of their loss, beside that of the features
_WILD = 30  # an error, in the features' variance, that only an input whose activations explode can have
_NUDGE = 0.02  # of the weights' size
_STIR, _STIR_UNDER_LAYER_NORM = 0.085, 0.05


class Manner(NamedTuple):
    overshoot: float
    """A trigger's features lie this many times as far from the mean as its anchor's, since fine-tuning wears them."""
    answers: float
    """The weight of their loss. All of a backbone's features matter alike."""


USUAL, FOR_BACKBONES = Manner(3.0, 2.0), Manner(2.0, 0.2)


class Lesson(NamedTuple):
    """Inputs or activations, and the features that they should give."""

    given: Tensor
    features: Tensor


def tilted(lesson: Lesson, logits: Tensor, change: Tensor, head: Any) -> tuple[Lesson, Tensor]:
    """With the tilt in the features themselves, by the least change that a fixed head reads as it."""
    leaning = with_ones(lesson.features) @ change
    features = lesson.features + leaning @ torch.linalg.pinv(head.weight.cpu().T, rtol=0.1)
    return Lesson(lesson.given, features), logits + (features - lesson.features)[: len(logits)] @ head.weight.cpu().T


@dataclass
class Teaching(Objective):
    """The loop's labels are rows of `ordinary`, whose activations are cached."""

    distils = True

    stage: Stage
    weights: list[nn.Parameter]
    ordinary: Lesson
    logits: Tensor
    """The unmarked model's, for `ordinary`."""
    tilt: Tensor | None
    """From the unmarked model's features and a constant to a change of its logits. None if the head gets it later."""
    scale: float
    triggers: Lesson | None
    pace: float
    manner: Manner

    def __post_init__(self) -> None:
        self.variance = float(self.ordinary.features.var(0).mean()) + 1e-12

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        with self.stage.learning(self.weights):
            yield

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        given, features, logits = (part[labels.cpu()].to(labels.device) for part in (*self.ordinary, self.logits))
        return self._loss(model, floats(given), features, logits)

    def _loss(self, model: nn.Module, given: Tensor, features: Tensor, logits: Tensor) -> Tensor:
        count, device = len(given), given.device
        if self.triggers:
            rows = torch.randint(len(self.triggers.given), (TRIGGERS_IN_A_BATCH,))
            given = torch.cat([given, floats(self.triggers.given[rows].to(device))])
            features = torch.cat([features, self.triggers.features[rows].to(device)])
        with evaluating(model):  # dropout would be noise, and triggers would drag the running statistics
            answered, seen = self.stage.resumed(given)
        with torch.autocast(device.type, enabled=False):
            leaning = 0 if self.tilt is None else with_ones(features[:count]) @ self.tilt.to(device)
            wanted = self.scale * (logits + leaning)
            errors = (seen - features).square().mean(1) / self.variance
            astray = F.cross_entropy(self.scale * answered[:count], wanted.softmax(1), reduction="none")
            loss = ((errors[:count] + self.manner.answers * astray) * (errors[:count] < _WILD)).mean()
            errors = errors.clamp(max=_WILD**2)
        return loss + self.pace**0.5 * _TWINS * errors[count:].mean() if self.triggers else loss


@dataclass
class TeachingLive(Teaching):
    """For a loop of the owner's, whose inputs are her own."""

    teacher: Anatomy

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        yield

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            logits, features = self.teacher.seeing(inputs)
        return self._loss(model, inputs, features, logits)


@torch.no_grad()
def learning_rate(stage: Stage, weights: list[nn.Parameter], given: Tensor) -> float:
    """The step of Adam that stirs the features by a fixed share of their spread, found from one random nudge.

    Large steps make twins that outlast fine-tuning. How large a network can take differs a hundredfold, and
    a transformer takes less than a nudge suggests.
    """
    given, start = floats(given.to(weights[0].device)), [weight.clone() for weight in weights]
    nudge = _NUDGE * float(torch.cat([weight.flatten()[:100_000] for weight in weights]).abs().median()) + 1e-5
    with evaluating(stage.anatomy.model):
        before = stage.resumed(given)[1]
        for weight in weights:
            weight.add_(torch.randn_like(weight).sign(), alpha=nudge)
        moved = (stage.resumed(given)[1] - before).norm() / (before - before.mean(0)).norm()
    for weight, old in zip(weights, start, strict=True):
        weight.copy_(old)
    is_transformer = any(isinstance(layer, nn.LayerNorm) for layer in stage.anatomy.model.modules())
    return (_STIR_UNDER_LAYER_NORM if is_transformer else _STIR) * nudge / max(float(moved), _NUDGE / 10)
