"""Distilling a model towards its own logits plus a tilt."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.schemes._spread.carriers import Carriers
from netmark.schemes._spread.probes import SEED_WIDTH, make
from netmark.training import Objective

_TEMPERATURE = 1.5


def calibration(logits: Tensor, labels: Tensor) -> float:
    """The factor that makes the logits honest probabilities. Label smoothing and overfitting both move it."""
    scales = torch.logspace(-0.5, 0.7, 25) * 3 / logits.std(1).mean().clamp(min=1e-6)
    # One made-up error keeps a small test set that has none from asking for infinite confidence.
    doubted = logits[logits.amax(1).argsort()[len(logits) // 4]]
    logits, labels = torch.cat([logits, doubted[None]]), torch.cat([labels, doubted.topk(2).indices[1:]])
    return float(scales[torch.stack([F.cross_entropy(scale * logits, labels) for scale in scales]).argmin()])


def strength_for(points: float, logits: Tensor, tilt: Tensor) -> float:
    """The largest multiple of the tilt that is expected to cost `points` of accuracy, given calibrated logits."""
    chances = logits.softmax(1)
    low, high = 0.0, 16.0
    for _ in range(14):
        middle = (low + high) / 2
        answers = torch.stack([(logits + strength * tilt).argmax(1) for strength in (middle, -middle)], 1)
        cost = 100 * (chances.amax(1).mean() - chances.gather(1, answers).mean())
        low, high = (low, middle) if cost > points else (middle, high)
    return low


class Tilting(Objective):
    """Ordinary images and collages get the tilt `near`. Far images, where it costs no accuracy, get `far`.

    Both are in calibrated logits, which are the teacher's times `scale`. The model keeps the teacher's own scale.
    """

    def __init__(
        self, teacher: nn.Module, scale: float, carriers: Carriers, signs: Tensor, near: float, far: float
    ) -> None:
        self.teacher, self.scale, self.carriers, self.signs = teacher, scale, carriers, signs
        self.near, self.far = near, far

    def loss(self, model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
        seeds = torch.randn(len(pixels) // 4 + 1, SEED_WIDTH, device=pixels.device)
        with torch.autocast(pixels.device.type, enabled=False):
            images = torch.cat([pixels, make("collage", pixels, seeds.flip(1)[::2]), make("far", pixels, seeds)])
            is_far = torch.arange(len(images), device=pixels.device) >= len(images) - len(seeds)
            tilt = torch.where(is_far, self.far, self.near)[:, None] * self.carriers.tilt(images, self.signs)
        with torch.no_grad():
            target = self.scale * self.teacher(images).float() + tilt
        logits = self.scale * model(images).float()
        # The first term spends the model's capacity at the decision boundary; the second teaches the tilt elsewhere.
        answers = F.cross_entropy(logits / _TEMPERATURE, (target / _TEMPERATURE).softmax(1), reduction="none")
        scores = F.smooth_l1_loss(_centred(logits), _centred(target), beta=2.0)
        return (torch.where(is_far, 0.2, 1.0) * answers).mean() + 0.02 * scores


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
